"""Forward and backward passes, which turn a batch into the gradients of a stack of models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.trainer.batch_norm import allow_single_example
from aclmpi.engine.trainer.stacks import ModelStack

# From a model and a step to a term that is added to the loss, if that step has one.
ExtraLoss = Callable[[nn.Module, int], Tensor | None]


class Batch(NamedTuple):
    """One step's examples. Model k's are the first `counts[k]` of its row; the rest weigh 0."""

    rows: Tensor  # (models, width): places among the rank's training examples
    weights: Tensor  # (models, width): of each example's loss
    draws: Tensor | None  # (models, width, any): random numbers, as for crops and flips
    counts: list[int]
    shares: np.ndarray | None = None  # (models,): what this rank's examples weigh in its team


@dataclass(frozen=True, kw_only=True)
class PassSettings:
    """What every pass needs beside the models and the batch."""

    data: ClientData
    architectures: Architectures
    label_prior: bool


class SeparatePasses:
    """Forms the gradients of a stack one model after another, which suits any model.

    Dropout is keyed by a model's number, the step, and this rank's `place` in its team.
    `on_gradient` is given each model's gradient as soon as that is complete.
    """

    def __init__(
        self,
        stack: ModelStack,
        settings: PassSettings,
        *,
        numbers: Sequence[int],
        place: int,
        on_gradient: Callable[[Tensor], None] | None = None,
    ) -> None:
        self._stack = stack
        self._settings = settings
        self._numbers = numbers
        self._place = place
        self._on_gradient = on_gradient

    def form_gradients(self, batch: Batch, step: int) -> Tensor:
        stack = self._stack
        settings = self._settings
        losses = torch.zeros(len(self._numbers), device=settings.data.device)
        for index, count in enumerate(batch.counts):
            if count:
                settings.architectures.seed_dropout(self._numbers[index], step, self._place)
                loss = model_loss(stack, index, batch, slice(count), settings)
                stack.backward(index, loss)
                losses[index] = loss.detach()
            else:
                stack.gradients[index].zero_()
            if self._on_gradient:
                self._on_gradient(stack.gradients[index])
        return losses


def model_loss(
    stack: ModelStack, index: int, batch: Batch, examples: slice | Tensor, settings: PassSettings
) -> Tensor:
    """Return the weighted loss of one model of a stack, on some `examples` of its batch."""
    data = settings.data
    model = stack.models[index]
    rows = batch.rows[index, examples]
    draws = None if batch.draws is None else batch.draws[index, examples]
    with allow_single_example(model, len(rows)), settings.architectures.autocast():
        outputs = data.outputs(model, data.train, rows, draws)
    return data.losses(outputs, rows, settings.label_prior) @ batch.weights[index, examples]


class JointPass:
    """Forms all the gradients of a batch in one pass, as batched operations if it has several.

    Only the parameters at the places `trained` get a gradient; None is all. An `extra_loss` needs
    a stack of one model.
    """

    def __init__(
        self,
        stack: ModelStack,
        settings: PassSettings,
        *,
        trained: list[int] | None = None,
        extra_loss: ExtraLoss | None = None,
    ) -> None:
        self._stack = stack
        self._settings = settings
        self._trained = trained
        self._extra_loss = extra_loss
        self._batched = len(stack.models) > 1
        assert not (extra_loss and self._batched), "An extra loss needs a stack of one model."

    def form_gradients(self, batch: Batch, step: int) -> Tensor:
        data = self._settings.data
        if batch.rows.numel() == 0:  # this rank holds none of the batch's clients
            self._stack.gradients.zero_()
            return batch.weights.sum(1)
        rows = batch.rows.flatten()
        draws = None if batch.draws is None else batch.draws.flatten(0, 1)
        outputs = self._forward(data.inputs(data.train, rows, draws), batch)
        by_example = data.losses(outputs, rows, self._settings.label_prior)
        losses = (by_example.view_as(batch.weights) * batch.weights).sum(1)
        self._backward(losses, step)
        return losses.detach()

    def _forward(self, inputs: Tensor, batch: Batch) -> Tensor:
        architectures = self._settings.architectures
        if self._batched:
            by_model = inputs.unflatten(0, batch.rows.shape)
            with architectures.autocast():
                return self._stack.forward_all(by_model).flatten(0, 1)
        model = self._stack.models[0]
        with allow_single_example(model, len(inputs)), architectures.autocast():
            return model(inputs)

    def _backward(self, losses: Tensor, step: int) -> None:
        stack = self._stack
        if self._batched:
            stack.backward_all(losses.sum(), self._trained)
            return
        loss = losses[0]
        if self._extra_loss:
            extra = self._extra_loss(stack.models[0], step)
            if extra is not None:
                loss = loss + extra
        stack.backward(0, loss, self._trained)
