"""Clients, as a round method sees them."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.engine.rounds.local import LocalTraining
from aclmpi.engine.rounds.objective import LocalObjective
from aclmpi.models.inference import in_batches
from aclmpi.models.state import State

# The entry of a client's state in which the engine keeps the client's own weights.
KEPT_WEIGHTS = "vector"


class Client:
    """One client, for the length of one call of a method's hook."""

    def __init__(
        self,
        number: int,
        local: LocalTraining,
        *,
        size: int,
        state: State,
        objective: LocalObjective,
        round_number: int,
    ) -> None:
        self.number = number
        self.size = size  # its training examples
        self.state = state  # lasts from round to round
        self._local = local
        self._objective = objective
        self._round_number = round_number
        self._rngs: list[np.random.Generator] = []
        self._losses: list[Tensor] = []

    def train(self) -> None:
        """Train this client's model as the method's `begin_round` asked, by the `fed` settings."""
        (mean_loss,) = self._local.train([self.number], self._streams(), self._objective)
        self._losses.append(mean_loss)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the inputs and targets of one shuffled epoch, on the device."""
        data = self._local.settings.data
        epoch = self._local.draw_epochs([self.number], self._streams(), 1)
        for step in range(epoch.steps):
            batch = epoch.at(step)
            not_held_out = batch.weights > 0
            rows = batch.rows[not_held_out]
            draws = None if batch.draws is None else batch.draws[not_held_out]
            if len(rows):
                yield data.inputs(data.train, rows, draws), data.train.y[rows]

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the run's loss as a mean over a batch. It counts towards the loss curve."""
        settings = self._local.settings
        outputs = outputs.float()
        if settings.label_prior:
            outputs = outputs + settings.data.prior_offsets(self.number)
        loss = settings.data.loss(outputs, targets).mean()
        self._losses.append(loss.detach())
        return loss

    def mean_loss(self) -> Tensor:
        """Return the mean of the losses so far, or 0 if there are none."""
        if not self._losses:
            return torch.zeros(())
        return torch.stack(self._losses).mean()

    def load_last_model(self) -> None:
        """Make the hook's model the one that this client last trained, if it has trained any.

        It is for a method that `keeps_models`.
        """
        if KEPT_WEIGHTS in self.state:
            self._local.models.load(self.state[KEPT_WEIGHTS])

    def _streams(self) -> list[np.random.Generator]:
        if not self._rngs:
            self._rngs = self._local.start_streams([self.number], self._round_number)
        return self._rngs


class Cohort:
    """Some clients of one architecture, which are asked the same thing at once."""

    def __init__(self, clients: np.ndarray, sizes: np.ndarray, local: LocalTraining) -> None:
        self._clients = clients
        self._sizes = sizes
        self._local = local

    def __len__(self) -> int:
        return len(self._clients)

    def mean_losses(self, weights: Tensor) -> np.ndarray:
        """Return each client's mean loss on its training examples, under a weight vector."""
        if len(self) == 0:
            return np.zeros(0)
        data = self._local.settings.data
        model = self._local.models.load(weights)
        rows = data.on_device(data.train.rows(self._clients, self._sizes))
        losses = in_batches(
            model, rows, data.train.values_each, lambda part: self._losses(model, part)
        )
        starts = np.cumsum(self._sizes) - self._sizes
        return np.add.reduceat(losses.double().cpu().numpy(), starts) / self._sizes

    def _losses(self, model: nn.Module, rows: Tensor) -> Tensor:
        data = self._local.settings.data
        outputs = model(data.inputs(data.train, rows))
        return data.losses(outputs, rows, self._local.settings.label_prior)
