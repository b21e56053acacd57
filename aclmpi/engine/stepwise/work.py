"""Stepwise work: model G minimises Σ_j α_Gj L_j, with one reduction over its team a step."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import TrainConfig
from aclmpi.distributed.shards import MIN_SHARDED, Replicated, Sharded
from aclmpi.distributed.teams import Team
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Diverged, Job, Output
from aclmpi.engine.stepwise.batches import Batch, Batches, Member
from aclmpi.engine.stepwise.stopping import Stopping
from aclmpi.engine.trainer.buffers import SharedBuffers, tolerating
from aclmpi.engine.trainer.optimisers import OPTIMISERS
from aclmpi.engine.trainer.stacks import ModelStack
from aclmpi.errors import listing
from aclmpi.models.state import State, load_state, state_of

# `weight_decay: auto` is this over a model's effective number of examples: a Gaussian prior.
PRIOR_STRENGTH = 5.0


def shards(parameters: int, ranks: int, device: torch.device, config: TrainConfig) -> bool:
    """Whether each rank updates only a slice. On a GPU, the whole update costs next to nothing."""
    blocking = config.local_steps == 1 and not config.overlap
    return ranks > 1 and blocking and device.type == "cpu" and parameters >= MIN_SHARDED


@dataclass(frozen=True, kw_only=True)
class Recipe:
    architecture: int
    config: TrainConfig
    initialise: Callable[[nn.Module, int], None] | None = None
    draws: int | None = None
    averages_weights: bool = False


class GroupTrainer:
    """Some of a job's `models`, of one architecture, on one rank of their team."""

    def __init__(
        self,
        job: Job,
        models: Sequence[int],
        recipe: Recipe,
        *,
        architectures: Architectures,
        data: ClientData,
        team: Team,
        holders: np.ndarray | None = None,
        start: State | None = None,
    ) -> None:
        self.job, self.models, self.architectures = job, list(models), architectures
        self.recipe, config = recipe, recipe.config
        self.data, self.team, self.config = data, team, config
        member = Member(team.world.rank, team.world.size, holders)
        users = np.sort(np.concatenate([job.users[model] for model in self.models]))
        self.clients, self.examples = users[member.takes(users)], 0
        architecture = recipe.architecture
        self.stacked = architectures.stack_size(architecture) > 1 and len(self.models) > 2
        self.stack = ModelStack(architectures.templates[architecture], len(self.models))
        if start:
            self.stack.load(start)
        for number, model in zip(self.models, self.stack.models, strict=True):
            if recipe.initialise:
                recipe.initialise(model, number)
        self.stopping = None
        if job.patience:
            checked = [member.answers_for(job, model, config) for model in self.models]
            self.stopping = Stopping(
                job, self.models, checked, self.stack, data, team.world, recipe.averages_weights
            )
        self.batches = Batches(
            job, self.models, member, data, config, architectures.seed, recipe.draws
        )
        self.buffers = SharedBuffers(self.stack.models if member.size > 1 else [], team.reducer)

        count, width = self.stack.parameters.shape
        self.layout = Replicated(team.reducer)
        if shards(width, member.size, data.device, config) and not team.reducer.by_torch:
            self.layout = Sharded(team.reducer, width)
        self._parts = self.layout.parts(self.stack.parameters)
        self._gradients = self.layout.parts(self.stack.gradients)
        self.optimiser = OPTIMISERS[config.optimizer].make(self._parts, config.momentum)
        # A prior belongs in the gradient, whatever the optimiser.
        self._decoupled = OPTIMISERS[config.optimizer].decoupled and config.weight_decay != "auto"
        # Where weight decay pulls, if not to 0.
        self._anchors = [part.clone() for part in self._parts if start and config.weight_decay]

        decay = config.weight_decay
        if decay == "auto":
            weights = job.weights[self.models]
            decay = PRIOR_STRENGTH * (weights.power(2) @ (1 / data.federation.sizes))
        served = job.curve_shares(self.models)
        here = [member.part(job, model, config).weight for model in self.models]
        self._served, self._share, decays = (
            data.on_device(np.full(count, values, np.float32)[:, None])
            for values in (served, here, decay)
        )
        self._decays = self.layout.parts(decays)
        self._losses = torch.zeros(job.curve_points, device=data.device)
        # Once a gradient is not finite, updates stop, and the steps since then are counted.
        self._broken, self._steps_broken = torch.zeros(2, device=data.device)

    def step(self, step: int) -> None:
        """Waits for the device only to check the held-out loss."""
        stopping, losses = self.stopping, None
        if not (stopping and stopping.stopped.all()):
            losses = self._descend(step)
        shown = stopping.shown(losses) if stopping else losses
        assert shown is not None
        self._losses[step * len(self._losses) // self.job.steps] += shown @ self._served[:, 0]
        if stopping and losses is not None:
            stopping.after(step, losses)

    def _descend(self, step: int) -> Tensor:
        config, reducer, gradients = self.config, self.team.reducer, self.stack.gradients
        batch, apart = self.batches.at(step), config.local_steps > 1
        overlap = config.overlap and not (apart or self.stacked)
        losses = self._pass_stacked(batch) if self.stacked else self._pass(batch, step, overlap)
        self.buffers.note(batch.counts, batch.shares)
        self.examples += sum(batch.counts)
        if overlap:
            reducer.finish()
        elif apart:
            gradients.div_(self._share.clamp(min=1e-30))
        else:
            self.layout.sum(gradients)
        self.update(step)
        self.layout.share(self.stack.parameters)
        if (step + 1) % config.local_steps == 0 or step + 1 == self.job.steps:
            self.buffers.combine()
            if apart and self.team.world.size > 1:
                for (flat,) in (self._parts, *self.optimiser.state.values()):
                    reducer.sum(flat.mul_(self._share))
        return losses

    def update(self, step: int) -> None:
        rate = self._rate(step)
        for i, part in enumerate(self._gradients):
            target, scale = (self._parts[i], -rate) if self._decoupled else (part, 1)
            if self.config.weight_decay:
                target.addcmul_(self._parts[i], self._decays[i], value=scale)
            if self._anchors:
                target.addcmul_(self._anchors[i], self._decays[i], value=-scale)
            torch.maximum(self._broken, 1 - part.sum().isfinite().float(), out=self._broken)
        self._steps_broken += self._broken
        self.optimiser.step(self._gradients, rate, step, skip=self._broken)

    def settle(self, done: int) -> np.ndarray:
        world, names = self.team.world, self.data.federation.names
        ago = int(self._steps_broken)
        overflowed = done == self.job.steps and not self.stack.parameters.isfinite().all()
        longest, overflowed = world.max(np.array([ago, overflowed]))
        if not (longest or overflowed):
            losses = self._losses.double().cpu().numpy()
            self._losses.zero_()
            return losses
        mine = self._culprits(done - longest) if longest else []
        culprits = sorted(set().union(*world.allgather(mine)))
        whose = f"client {listing(repr(names[i]) for i in culprits)}" if culprits else "a model"
        raise Diverged(
            f"{self.job.name}: at step {done - max(longest, 1) + 1} the gradient of {whose} is "
            f"NaN or infinite, so that model is not saved. Lower train.lr (now {self.job.lr:g}), "
            "or look for values in that data that the model cannot take."
        )

    def outputs(self) -> list[Output]:
        models, groups = dict(zip(self.models, self.stack.models, strict=True)), self.job.groups
        unused = models if not self.job.kind.serves_clients and self.team.world.is_root else {}
        return [Output(groups, lambda client: models[groups[client]], unused)]

    def snapshots(self) -> Iterator[tuple[int, State]]:
        whole = {name: torch.empty_like(self.stack.parameters) for name in self.optimiser.state}
        for name, flat in whole.items():
            torch._foreach_copy_(self.layout.parts(flat), self.optimiser.state[name])
            self.layout.share(flat)
        for k, number in enumerate(self.models if self.team.world.is_root else []):
            state = {f"model/{name}": v for name, v in state_of(self.stack.models[k]).items()}
            more = {name: flat[k] for name, flat in whole.items()}
            more |= self.stopping.state(k) if self.stopping else {}
            yield number, state | {name: v.to("cpu", copy=True) for name, v in more.items()}

    def restore(self, snapshots: Mapping[int, State]) -> None:
        for name, parts in self.optimiser.state.items():
            flat = torch.stack([snapshots[number][name] for number in self.models])
            torch._foreach_copy_(parts, self.layout.parts(flat.to(self.data.device)))
        for number, model in zip(self.models, self.stack.models, strict=True):
            own = snapshots[number].items()
            load_state(model, {k.removeprefix("model/"): v for k, v in own if "model/" in k})
        if self.stopping:
            self.stopping.restore([snapshots[number] for number in self.models])

    def model_bytes(self) -> int:
        state = [part for parts in self.optimiser.state.values() for part in parts]
        held = (self.stack.parameters, self.stack.gradients, *state, *self._anchors)
        copies = bool(self.stopping) + self.recipe.averages_weights
        return sum(tensor.nbytes for tensor in held) + copies * self.stack.parameters.nbytes

    def _rate(self, step: int) -> float:
        if self.config.schedule == "constant":
            return self.job.lr
        return self.job.lr * (1 + math.cos(math.pi * step / self.job.steps)) / 2

    def _loss(self, k: int, batch: Batch, part: slice | Tensor) -> Tensor:
        data, model, rows = self.data, self.stack.models[k], batch.rows[k, part]
        draws = None if batch.draws is None else batch.draws[k, part]
        with tolerating(model, len(rows)), self.architectures.autocast():
            outputs = data.outputs(model, data.train, rows, draws)
        return data.losses(outputs, rows, self.job.label_prior) @ batch.weights[k, part]

    def _pass(self, batch: Batch, step: int, overlap: bool) -> Tensor:
        losses = torch.zeros(len(self.models), device=self.data.device)
        for k, count in enumerate(batch.counts):
            if count:
                self.architectures.seed_dropout(self.models[k], step, self.team.world.rank)
                loss = self._loss(k, batch, slice(count))
                self.stack.backward(k, loss)
                losses[k] = loss.detach()
            else:
                self.stack.gradients[k].zero_()
            if overlap:
                self.team.reducer.start_sum(self.stack.gradients[k])
        return losses

    def _pass_stacked(self, batch: Batch) -> Tensor:
        data, rows = self.data, batch.rows.flatten()
        if len(rows) == 0:
            self.stack.gradients.zero_()
            return batch.weights.sum(1)
        draws = None if batch.draws is None else batch.draws.flatten(0, 1)
        x = data.inputs(data.train, rows, draws).unflatten(0, batch.rows.shape)
        with self.architectures.autocast():
            outputs = self.stack.forward_all(x).flatten(0, 1)
        each = data.losses(outputs, rows, self.job.label_prior).view_as(batch.weights)
        losses = (each * batch.weights).sum(1)
        self.stack.backward_all(losses.sum())
        return losses.detach()

    def _culprits(self, step: int) -> list[int]:
        """Repeat the failed step, on the models as they then were, one client at a time."""
        batch, found = self.batches.at(step), []
        for k, count in enumerate(batch.counts):
            slots = self.data.train.slots[batch.rows[k, :count]]
            for slot in slots.unique().tolist():
                loss = self._loss(k, batch, (slots == slot).nonzero()[:, 0])
                self.stack.backward(k, loss)
                if not (loss + self.stack.gradients[k].sum()).isfinite():
                    found.append(int(self.data.federation.mine[slot]))
        return found
