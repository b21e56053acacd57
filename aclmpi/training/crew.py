"""Local epochs for a round's clients, on models that are built once and reused."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.seeding import stream
from aclmpi.training.bench import Bench
from aclmpi.training.buffers import saved_buffers, tolerating
from aclmpi.training.cohort import Cohort, parameter_count
from aclmpi.training.descent import DirectDescent, large_dense_layer

# Small MLPs train side by side, while their parameters still fit a processor's cache.
STACK_VALUES = 2**20
MAX_STACK = 32


class Phase(NamedTuple):
    epochs: int
    trained: list[int] | None = None  # the places of the parameters that move; None is all


class Lesson(NamedTuple):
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


class Crew:
    """Seats for the clients of one architecture. A "vector" is a model's parameters and buffers."""

    def __init__(self, bench: Bench, kind: int, label_prior: bool, stack: bool) -> None:
        self.bench, self.label_prior, self.config = bench, label_prior, bench.config.fed
        template = bench.models[kind]
        plain = bench.built_in and not (self.config.momentum or self.config.weight_decay)
        direct = plain and large_dense_layer(template) is not None
        stack = stack and bench.stackable(kind) and not direct
        seats = STACK_VALUES // parameter_count(template) if stack else 1
        self.seats = min(seats, MAX_STACK) if seats > 2 else 1
        self.cohort = Cohort(template, self.seats)
        self.model, self._buffers = self.cohort.models[0], saved_buffers(self.cohort.models[0])
        self.initial = self.vector().clone()
        layer = large_dense_layer(self.model) if direct else None
        self._descent = layer and DirectDescent(self.model, layer)

    def vector(self, seat: int = 0) -> Tensor:
        """May be a view, which the next client overwrites."""
        own = self.cohort.parameters[seat]
        return (
            torch.cat([own, *(b.flatten().float() for b in self._buffers)])
            if self._buffers
            else own
        )

    def load(self, vector: Tensor, seat: int = 0) -> nn.Module:
        sizes = [self.cohort.parameters.shape[1], *(b.numel() for b in self._buffers)]
        parameters, *rest = vector.split(sizes)
        self.cohort.parameters[seat].copy_(parameters)
        for buffer, values in zip(self._buffers, rest, strict=True):
            buffer.copy_((values if buffer.is_floating_point() else values.round()).view_as(buffer))
        return self.cohort.models[seat]

    def columns(self, places: list[int]) -> Tensor:
        """Where in a vector the parameters at `places` are."""
        sizes = [leaf.numel() for leaf in self.cohort.leaves[0]]
        chosen = np.repeat(np.isin(np.arange(len(sizes)), places), sizes)
        return self.bench.on_device(np.flatnonzero(chosen))

    def train(self, clients: Sequence[int], lesson: Lesson, number: int) -> Tensor:
        """Round `number` for the seated `clients`, largest first. Returns their mean losses."""
        bench, cohort, config = self.bench, self.cohort, self.config
        rngs = [stream(bench.config.seed, "epochs", client, number) for client in clients]
        totals, taken = torch.zeros(len(clients), device=bench.device), np.zeros(len(clients))
        bench.seed_noise(clients[0], number)
        for phase in lesson.phases:
            changed = lesson.penalty or lesson.proximal or phase.trained or bench.bf16
            descent = None if changed else self._descent
            rows, weights, corners, counts = self._batches(clients, phase.epochs, rngs)
            if config.momentum:
                cohort.momenta.zero_()
            decay = None
            if phase.trained is not None:  # decay must spare the frozen part too
                cohort.gradients.zero_()
                decay = torch.zeros_like(cohort.parameters[0])
                decay[self.columns(phase.trained)] = config.weight_decay
            for step, count in enumerate(counts):
                active = int(np.count_nonzero(count))
                part = (step, slice(active), slice(int(count.max())))
                x = bench.inputs(
                    bench.train,
                    rows[part].flatten(),
                    None if corners is None else corners[part].flatten(0, 1),
                )
                with tolerating(self.model, len(x)), bench.autocast():
                    if self.seats > 1:
                        logits = cohort.forward_all(x.unflatten(0, (active, -1))).flatten(0, 1)
                    else:
                        logits = self.model(x)
                each = bench.losses(logits, rows[part].flatten(), self.label_prior)
                losses = (each.view(active, -1) * weights[part]).sum(1)
                totals[:active] += losses.detach()
                if descent:
                    descent.step(losses[0], config.lr)
                    continue
                if self.seats > 1:
                    cohort.backward_all(losses.sum(), phase.trained)
                else:
                    extra = lesson.penalty(self.model, clients[0], step) if lesson.penalty else None
                    cohort.backward(
                        0, losses[0] if extra is None else losses[0] + extra, phase.trained
                    )
                self._update(active, lesson, decay)
            taken += np.count_nonzero(counts, 0)
        return totals / bench.on_device(taken.astype(np.float32))

    def _update(self, active: int, lesson: Lesson, decay: Tensor | None) -> None:
        config = self.config
        gradients, parameters = self.cohort.gradients[:active], self.cohort.parameters[:active]
        if lesson.proximal:
            mu, anchor = lesson.proximal
            gradients.add_(parameters - anchor[: parameters.shape[1]], alpha=mu)
        if decay is not None:
            gradients.addcmul_(parameters, decay)
        uniform = config.weight_decay if decay is None else 0.0
        self.cohort.update(config.lr, config.momentum, weight_decay=uniform, first=active)

    def _batches(
        self, clients: Sequence[int], epochs: int, rngs: list[np.random.Generator]
    ) -> tuple[Tensor, Tensor, Tensor | None, np.ndarray]:
        """Rows, loss weights and crops, (steps, clients, width), and each batch's size."""
        bench, sizes = self.bench, self.bench.federation.sizes
        own = [
            epoch_batches(sizes[c], self.config.batch, epochs, rng)
            for c, rng in zip(clients, rngs, strict=True)
        ]
        places = np.full((len(own[0]), len(own), own[0].shape[1]), -1)
        corners = np.zeros((*places.shape, 2 * bool(bench.federation.encoding.crop)), np.float32)
        for seat, (batches, rng) in enumerate(zip(own, rngs, strict=True)):
            part = (slice(len(batches)), seat, slice(batches.shape[1]))
            places[part], corners[part] = batches, rng.random(corners[part].shape, np.float32)
        counts = (places >= 0).sum(2)
        weights = ((places >= 0) / np.maximum(counts, 1)[..., None]).astype(np.float32)
        rows = places.clip(0) + bench.first_row[list(clients)][:, None]
        crops = bench.on_device(corners) if corners.size else None
        return bench.on_device(rows), bench.on_device(weights), crops, counts
