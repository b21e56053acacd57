"""Local epochs for a round's clients, on models that are built once and reused."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config.federated import FedConfig
from aclmpi.data.partitioning.folds import Held
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.trainer.buffers import saved_buffers, tolerating
from aclmpi.engine.trainer.descent import DirectDescent, large_dense_layer
from aclmpi.engine.trainer.optimisers import Optimiser, Sgd
from aclmpi.engine.trainer.stacks import ModelStack
from aclmpi.models.scopes import Scopes
from aclmpi.seeding import stream

# Fewer than in stepwise work, since a seat's model is loaded and read for each client.
CACHED_VALUES = 2**20
MAX_SEATS = 32


class Phase(NamedTuple):
    epochs: int
    trained: list[int] | None = None  # the places of the parameters that move; None is all


class LocalObjective(NamedTuple):
    """What a method asks of each client in a round."""

    phases: list[Phase]
    # From (model, client, step) to a term that is added to the loss, if any.
    penalty: Callable[[nn.Module, int, int], Tensor | None] | None = None
    proximal: tuple[float, Tensor] | None = None  # μ, and the vector that it pulls towards


def epoch_batches(size: int, batch: int, epochs: int, rng: np.random.Generator) -> np.ndarray:
    """(steps, width): shuffled epochs of a client's examples. −1 pads an epoch's last batch."""
    batch = min(batch, size)
    rows = np.full((epochs, -(-size // batch) * batch), -1)
    rows[:, :size] = rng.permuted(np.tile(np.arange(size), (epochs, 1)), axis=1)
    return rows.reshape(-1, batch)


class LocalTrainer:
    """Seats for the clients of one architecture. A "vector" is a model's parameters and buffers."""

    def __init__(
        self,
        architectures: Architectures,
        architecture: int,
        data: ClientData,
        sizes: np.ndarray,
        config: FedConfig,
        label_prior: bool,
        stack: bool,
        held: Held = (),
    ) -> None:
        self.held = held
        self.architectures, self.data, self.sizes = architectures, data, sizes
        self.config, self.label_prior, self.examples = config, label_prior, 0
        template = architectures.templates[architecture]
        plain = architectures.built_in and not (config.momentum or config.weight_decay)
        direct = plain and large_dense_layer(template) is not None
        seats = architectures.stack_size(architecture, cached_values=CACHED_VALUES)
        self.seats = min(seats, MAX_SEATS) if stack and not direct else 1
        self.stack = ModelStack(template, self.seats)
        self.optimiser: Optimiser = Sgd([self.stack.parameters], config.momentum)
        self.model, self._buffers = self.stack.models[0], saved_buffers(self.stack.models[0])
        resting = (module for module in self.model.modules() if not module.training)
        self._frozen = {id(buffer) for module in resting for buffer in module.buffers(False)}
        self.initial = self.vector().clone()
        layer = large_dense_layer(self.model) if direct else None
        self._descent = layer and DirectDescent(self.model, layer)

    def vector(self, seat: int = 0) -> Tensor:
        """May be a view, which the next client overwrites."""
        own = self.stack.parameters[seat]
        return (
            torch.cat([own, *(b.flatten().float() for b in self._buffers)])
            if self._buffers
            else own
        )

    def load(self, vector: Tensor, seat: int = 0) -> nn.Module:
        sizes = [self.stack.parameters.shape[1], *(b.numel() for b in self._buffers)]
        parameters, *rest = vector.split(sizes)
        self.stack.parameters[seat].copy_(parameters)
        for buffer, values in zip(self._buffers, rest, strict=True):
            if id(buffer) not in self._frozen:  # even a mean of equal values is rounded
                whole = not buffer.is_floating_point()
                buffer.copy_((values.round() if whole else values).view_as(buffer))
        return self.stack.models[seat]

    def train(self, clients: Sequence[int], objective: LocalObjective, number: int) -> Tensor:
        """Round `number` for the seated `clients`, largest first. Returns their mean losses."""
        architectures, data = self.architectures, self.data
        stack, config = self.stack, self.config
        rngs = [stream(architectures.seed, "epochs", client, number) for client in clients]
        totals, taken = torch.zeros(len(clients), device=data.device), np.zeros(len(clients))
        architectures.seed_dropout(clients[0], number)
        for phase in objective.phases:
            changed = objective.penalty or objective.proximal or phase.trained or architectures.bf16
            descent = None if changed else self._descent
            rows, weights, draws, counts = self._batches(clients, phase.epochs, rngs)
            if config.momentum:
                for (flat,) in self.optimiser.state.values():
                    flat.zero_()
            decay = None
            if phase.trained is not None:  # decay must spare the frozen part too
                stack.gradients.zero_()
                decay = torch.zeros_like(stack.parameters[0])
                decay[Scopes(self.model).columns(phase.trained)] = config.weight_decay
            for step, count in enumerate(counts):
                active = int(np.count_nonzero(count))
                part = (step, slice(active), slice(int(count.max())))
                x = data.inputs(
                    data.train,
                    rows[part].flatten(),
                    None if draws is None else draws[part].flatten(0, 1),
                )
                with tolerating(self.model, len(x)), architectures.autocast():
                    if self.seats > 1:
                        outputs = stack.forward_all(x.unflatten(0, (active, -1))).flatten(0, 1)
                    else:
                        outputs = self.model(x)
                each = data.losses(outputs, rows[part].flatten(), self.label_prior)
                losses = (each.view(active, -1) * weights[part]).sum(1)
                totals[:active] += losses.detach()
                if descent:
                    descent.step(losses[0], config.lr)
                    continue
                if self.seats > 1:
                    stack.backward_all(losses.sum(), phase.trained)
                else:
                    extra = (
                        objective.penalty(self.model, clients[0], step)
                        if objective.penalty
                        else None
                    )
                    stack.backward(
                        0, losses[0] if extra is None else losses[0] + extra, phase.trained
                    )
                self._update(active, objective, decay, step)
            self.examples += int(counts.sum())
            taken += np.count_nonzero(counts, 0)
        return totals / data.on_device(taken.astype(np.float32))

    def _update(
        self, active: int, objective: LocalObjective, decay: Tensor | None, step: int
    ) -> None:
        config = self.config
        gradients, parameters = self.stack.gradients[:active], self.stack.parameters[:active]
        if objective.proximal:
            mu, anchor = objective.proximal
            gradients.add_(parameters - anchor[: parameters.shape[1]], alpha=mu)
        if decay is not None:
            gradients.addcmul_(parameters, decay)
        uniform = config.weight_decay if decay is None else 0.0
        self.optimiser.step([gradients], config.lr, step, uniform)

    def _batches(
        self, clients: Sequence[int], epochs: int, rngs: list[np.random.Generator]
    ) -> tuple[Tensor, Tensor, Tensor | None, np.ndarray]:
        """Rows, loss weights and random draws, (steps, clients, width), and each batch's size."""
        data, sizes = self.data, self.sizes
        own = [
            epoch_batches(sizes[c], self.config.batch, epochs, rng)
            for c, rng in zip(clients, rngs, strict=True)
        ]
        places = np.full((len(own[0]), len(own), own[0].shape[1]), -1)
        draws = np.zeros((*places.shape, data.draws), np.float32)
        for seat, (batches, rng) in enumerate(zip(own, rngs, strict=True)):
            part = (slice(len(batches)), seat, slice(batches.shape[1]))
            places[part], draws[part] = batches, rng.random(draws[part].shape, np.float32)
        counts = (places >= 0).sum(2)
        rows = places.clip(0) + data.train.first[list(clients)][:, None]
        used = (places >= 0) & ~np.isin(data.federation.train.folds[rows], self.held)
        weights = (used / used.sum(2, keepdims=True).clip(1)).astype(np.float32)
        noise = data.on_device(draws) if draws.size else None
        return data.on_device(rows), data.on_device(weights), noise, counts
