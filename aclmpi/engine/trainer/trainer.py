"""The training step: take a batch, form the gradient, combine it over the team, and update."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from aclmpi.engine.trainer.optimisers import Optimiser
from aclmpi.engine.trainer.penalties import Penalty

AnyBatch = TypeVar("AnyBatch")
BatchOut = TypeVar("BatchOut", covariant=True)
BatchIn = TypeVar("BatchIn", contravariant=True)


class BatchSource(Protocol[BatchOut]):
    """Says which examples each step trains on."""

    def at(self, step: int) -> BatchOut:
        """Return the batch of a step. Asking again gives the same."""


class GradientSource(Protocol[BatchIn]):
    """Writes gradients into the buffer that the trainer updates from."""

    def form_gradients(self, batch: BatchIn, step: int) -> Tensor | None:
        """Form the gradients of the first few models, or of all, and return their losses.

        None says that this step has no gradient, and is to be passed over.
        """


class Combiner(Generic[AnyBatch]):
    """Keeps the ranks that train a model together in agreement. This one is for a single rank."""

    def combine_gradients(self, batch: AnyBatch) -> None:
        """Make the gradients that this rank formed those that it is to update by."""

    def combine_weights(self, step: int) -> None:
        """Bring the ranks' weights together after the update of a step."""


class FiniteGuard:
    """Stops all updates once a gradient is not finite, without waiting for the device."""

    def __init__(self, device: torch.device) -> None:
        self.tripped = torch.zeros((), device=device)  # 0 or 1
        self.steps_skipped = torch.zeros((), device=device)

    def inspect(self, gradients: list[Tensor]) -> None:
        """Look at the gradients of one step."""
        for part in gradients:
            broken = 1 - part.sum().isfinite().float()
            torch.maximum(self.tripped, broken, out=self.tripped)
        self.steps_skipped += self.tripped


class Trainer(Generic[AnyBatch]):
    """Takes the training steps of some models, by the parts that it is handed.

    `parameters` and `gradients` are matching views of flat buffers with a row for each model.
    They are the whole buffers, or the slices of them that this rank updates. `rate` gives the
    learning rate of a step, and `weight_decay` is for the optimiser itself to apply.
    """

    def __init__(
        self,
        *,
        parameters: list[Tensor],
        gradients: list[Tensor],
        batches: BatchSource[AnyBatch],
        gradient_source: GradientSource[AnyBatch],
        optimiser: Optimiser,
        rate: Callable[[int], float],
        combiner: Combiner[AnyBatch] | None = None,
        penalties: Sequence[Penalty] = (),
        weight_decay: float = 0.0,
        guard: FiniteGuard | None = None,
    ) -> None:
        self.parameters = parameters
        self.gradients = gradients
        self.batches = batches
        self.gradient_source = gradient_source
        self.optimiser = optimiser
        self.rate = rate
        self.combiner: Combiner[AnyBatch] = combiner or Combiner()
        self.penalties = penalties
        self.weight_decay = weight_decay
        self.guard = guard
        self._rows = parameters[0].shape[0]

    def step(self, step: int) -> Tensor | None:
        """Take a step, and return this rank's part of the loss of each model that moved.

        Every rank of the team must call it. It returns None for a step that was passed over.
        """
        batch = self.batches.at(step)
        losses = self.gradient_source.form_gradients(batch, step)
        if losses is None:
            return None
        self.combiner.combine_gradients(batch)
        self.update(step, models=losses.shape[0])
        self.combiner.combine_weights(step)
        return losses

    def update(self, step: int, *, models: int) -> None:
        """Move the first `models` models by the gradients that are in the buffer."""
        parameters = self.parameters
        gradients = self.gradients
        if models < self._rows:
            parameters = [part[:models] for part in parameters]
            gradients = [part[:models] for part in gradients]
        rate = self.rate(step)
        for penalty in self.penalties:
            penalty.apply(parameters, gradients, rate)
        skip = None
        if self.guard:
            self.guard.inspect(gradients)
            skip = self.guard.tripped
        self.optimiser.step(gradients, rate, step, weight_decay=self.weight_decay, skip=skip)
