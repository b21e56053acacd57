"""Training under privacy. Both kinds are rounds of all ranks, in which the vault alone sees data.

A round that an earlier attempt released, and no checkpoint has, is passed over.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import Config
from aclmpi.distributed.teams import Team
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import SHARED, Job, Output
from aclmpi.engine.rounds.sampling import Hosting
from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.engine.trainer.optimisers import AdamW
from aclmpi.models.intercepts import WithIntercepts
from aclmpi.models.state import State, parameter_count, trainable
from aclmpi.privacy import budget, residuals
from aclmpi.privacy.clipping import Factors, PerExample
from aclmpi.privacy.descent import WEIGHTS, LinearDescent, clipping_bound
from aclmpi.privacy.scaling import usual_length

# Values of inputs, or of per-example gradients that must be formed, in one pass.
PASS_VALUES = {"cpu": 2**19, "cuda": 2**24}
FORMED_VALUES = 2**24
# However little noise there is, a client's update is at most this part of the weights' length.
MIN_STRIDES = 3


def _flat(model: nn.Module) -> Tensor:
    return torch.cat([p.detach().flatten() for p in trainable(model).values()])


@torch.no_grad()
def _loaded(model: nn.Module, flat: Tensor) -> nn.Module:
    own = list(trainable(model).values())
    for parameter, values in zip(own, flat.split([p.numel() for p in own]), strict=True):
        parameter.copy_(values.view(parameter.shape))
    return model


class PrivateDescent(RoundMethod):
    """`unit: example`. In each round, every client gives a noisy sum of its clipped gradients."""

    def __init__(
        self,
        job: Job,
        architectures: Architectures,
        data: ClientData,
        team: Team,
        config: Config,
        hosting: Hosting,
    ) -> None:
        assert data.vault
        self.job, self.data, self.team, self.vault = job, data, team, data.vault
        self.clients = np.flatnonzero(hosting.homes == team.world.rank)
        template, federation = architectures.templates[0], data.federation
        self.model, self.name = copy.deepcopy(template), budget.gradients_of(job.name)
        plain = architectures.built_in and not config.train.loss
        self.gradients = PerExample(template, lambda out, y, add: data.loss(out + add, y), plain)
        self.offsets = data.on_device(data.task.offsets(federation.label_counts) * job.label_prior)
        self.shared = _flat(template).repeat(job.weights.shape[0], 1)
        self.intercepts = torch.zeros((len(job.groups), data.task.width), device=data.device)
        self.spread = torch.tensor([residuals.USUAL_ERROR])
        self.bound = 1.0
        self.optimiser: LinearDescent | AdamW
        if architectures.built_in and config.model.name == "mlp" and not config.model.hidden:
            task, length = data.task.name, usual_length(federation.encoding)
            noise = self.vault.deviations(self.name, job.weights)
            self.bound = clipping_bound(task, length, noise, self.shared.shape[1] * job.steps)
            self.optimiser = LinearDescent(self.shared.zero_(), self.bound * noise, job.steps, task)
        else:
            self.optimiser = AdamW([self.shared], 0.9)
        rows = PASS_VALUES[data.device.type] // math.prod(federation.encoding.shape)
        if not self.gradients.closed_form:
            rows = min(rows, FORMED_VALUES // parameter_count(template))
        self.shape = self.shared.shape[1], max(rows // (1 + 3 * (config.model.name != "mlp")), 1)

    @property
    def examples(self) -> int:
        return 0

    def step(self, step: int) -> None:
        job, vault = self.job, self.vault
        found = vault.noisy_gradients(
            self.name, step, job.weights, self._gradients, self.shape, self.bound
        )
        if found is not None:
            self.optimiser.step([found], job.lr * min(1, 2 - 2 * step / job.steps), step)
        if step + 1 < job.steps:
            return
        if (name := budget.intercepts_of(job.name)) in vault.ledger:
            self.intercepts[:, 0] = residuals.intercepts(vault, name, self._outputs, self.data.task)
        if (name := budget.errors_of(job.name)) in vault.ledger:
            self.spread[0] = residuals.mean_error(vault, name, self._outputs, self.data.task)

    def settle(self, done: int) -> np.ndarray:
        return np.zeros(self.job.curve_points)

    def outputs(self) -> list[Output]:
        groups, own = self.job.groups, budget.intercepts_of(self.job.name) in self.vault.ledger

        def model_of(client: int) -> nn.Module:
            model, members = (
                _loaded(self.model, self.shared[groups[client]]),
                groups == groups[client],
            )
            return WithIntercepts.among(model, self.intercepts, members) if own else model

        return [Output(groups, model_of, errors=residuals.like(float(self.spread), self.data.task))]

    def snapshots(self) -> Iterator[tuple[int, State]]:
        if self.team.world.is_root:
            yield (
                SHARED,
                {name: value.to("cpu", copy=True) for name, value in self._state().items()},
            )

    def restore(self, snapshots: Mapping[int, State]) -> None:
        for name, value in self._state().items():
            value.copy_(snapshots[SHARED][name])

    def model_bytes(self) -> int:
        return sum(value.nbytes for value in self._state().values())

    def _state(self) -> State:
        own = {"vector": self.shared, "intercepts": self.intercepts, "spread": self.spread}
        return own | {name: parts[0] for name, parts in self.optimiser.state.items()}

    def _gradients(self, model: int) -> Callable[[Tensor, Tensor, Tensor], Factors]:
        _loaded(self.gradients.model, self.shared[model])
        return lambda x, y, clients: self.gradients(
            self.data.prepare(x), _coded(self.data, y), self.offsets[clients]
        )

    @torch.no_grad()
    def _outputs(self, x: Tensor, y: Tensor, clients: Tensor) -> tuple[Tensor, Tensor]:
        """Each example goes through its model by itself, unless that is known to be harmless."""
        outputs, groups = self.intercepts[clients], self.data.on_device(self.job.groups)[clients]
        for group in groups.unique().tolist():
            model = _loaded(self.gradients.model, self.shared[group]).eval()
            inputs = self.data.prepare(x[groups == group])
            parts = [inputs] if self.gradients.closed_form else inputs.split(1)
            outputs[groups == group] += torch.cat([model(part) for part in parts])
        return outputs, _coded(self.data, y)


def _coded(data: ClientData, y: Tensor) -> Tensor:
    return data.on_device(data.federation.encoding.coding.coded(y.cpu().numpy()))


class _ByClient(RoundMethod):
    """`unit: client`. Every update is scaled to the bound, so that no rate needs tuning. The bound
    is that at which the noise of all rounds is as long as the weights."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self.data.vault
        self.vault, self.name = self.data.vault, budget.gradients_of(self.job.name)
        self.length, release = (
            self.trainers[0].stack.parameters.shape[1],
            self.vault.ledger[self.name],
        )
        noise = release.noise / (release.sampling_rate * len(self.sizes))
        reach = noise * math.sqrt(self.length * self.job.steps)
        self.bound = WEIGHTS[self.data.task.name] / max(reach, MIN_STRIDES)
        self.spread = torch.tensor([residuals.USUAL_ERROR])

    @property
    def examples(self) -> int:
        return 0  # the count would tell who was drawn

    def step(self, step: int) -> None:
        updates = partial(self._updates, step)
        if (
            mean := self.vault.noisy_mean_update(self.name, step, updates, self.bound, self.length)
        ) is not None:
            self.shared[0, : self.length] += mean * min(1, 3 - 3 * step / self.job.steps)
        if (
            step + 1 == self.job.steps
            and (name := budget.errors_of(self.job.name)) in self.vault.ledger
        ):
            self.spread[0] = residuals.mean_error(self.vault, name, self._outputs, self.data.task)

    def outputs(self) -> list[Output]:
        errors = residuals.like(float(self.spread), self.data.task)
        model = copy.deepcopy(self.architectures.templates[0])  # one that has seen no example
        views = self.trainers[0].stack.views(self.shared)
        _loaded(model, torch.cat([view[0].flatten() for view in views]))
        return [Output(np.zeros_like(self.sizes), lambda _: model, errors=errors)]

    def snapshots(self) -> Iterator[tuple[int, State]]:
        for number, state in super().snapshots():
            yield number, state | {"spread": self.spread}

    def restore(self, snapshots: Mapping[int, State]) -> None:
        super().restore(snapshots)
        self.spread = snapshots[SHARED]["spread"]

    def _updates(self, step: int, mine: list[int]) -> Iterator[Tensor]:
        objective = self.begin(step, np.array(mine), mine)
        for _, _, vector in self.trained(mine, objective, step):
            update = (vector - self.shared[0])[: self.length]
            yield self.bound * nn.functional.normalize(update, dim=0)

    @torch.no_grad()
    def _outputs(self, x: Tensor, y: Tensor, clients: Tensor) -> tuple[Tensor, Tensor]:
        model = self.outputs()[0].model_of(0).eval()
        own = self.data.prepare(x).split(clients.unique_consecutive(return_counts=True)[1].tolist())
        return torch.cat([model(part) for part in own]), _coded(self.data, y)


def privately(kind: type[RoundMethod] | None) -> type[RoundMethod]:
    """What trains a round-based method of this `kind` under privacy, or else a stepwise one."""
    return (
        PrivateDescent if kind is None else type(f"Private{kind.__name__}", (_ByClient, kind), {})
    )
