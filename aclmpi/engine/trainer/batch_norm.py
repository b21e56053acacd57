"""BatchNorm in a user's model: its running statistics, and its dislike of a batch of one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.teams import Team
from aclmpi.engine.releasing import sum_over_team
from aclmpi.models.scopes import Scopes

BUFFER_CHANGES = Label("changes of a model's running statistics", Content.MODEL)
# Stands in for a total weight of 0, where no rank has moved the statistics.
TINY = 1e-300


@contextmanager
def allow_single_example(model: nn.Module, examples: int) -> Iterator[None]:
    """Have a batch of one example normalised by the running statistics, which it leaves alone."""
    layers = []
    if examples == 1:
        norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        layers = [layer for layer in norms if layer.training]
    for layer in layers:
        layer.eval()
    yield
    for layer in layers:
        layer.train()


def set_buffer(buffer: Tensor, values: Tensor) -> None:
    """Copy flat floating-point values into a buffer, rounded if it holds whole numbers."""
    if not buffer.is_floating_point():
        values = values.round()
    buffer.copy_(values.view_as(buffer))


class SharedBuffers:
    """Keeps the buffers of like models the same on all ranks of the team that trains them."""

    def __init__(self, models: Sequence[nn.Module], team: Team) -> None:
        self._team = team
        self._buffers = [Scopes(model).buffers for model in models]
        self._weights = np.zeros(len(models))  # this rank's say in each model's next mean
        self._agreed: Tensor | None = None  # None if there is nothing to agree on
        if team.world.size > 1 and any(self._buffers):
            self._agreed = self._flatten()

    def note_step(self, counts: Sequence[int], shares: np.ndarray | None) -> None:
        """Count a step. A rank's say follows the part of the batch that moved its statistics."""
        if self._agreed is not None:
            assert shares is not None
            moved = np.array(counts) > 1
            self._weights += np.where(moved, shares, 0)

    def combine(self) -> None:
        """Apply the ranks' mean change since the last call. Every rank of the team must call it.

        For a counter of batches, that mean is the number of steps.
        """
        if self._agreed is None:
            return
        current = self._flatten()
        weights = torch.from_numpy(self._weights[:, None]).to(current.device, non_blocking=True)
        # An infinite value that has stayed as it was must not give NaN.
        change = torch.where(current == self._agreed, 0, current - self._agreed)
        message = torch.cat([change * weights, weights], 1)
        sum_over_team(self._team, BUFFER_CHANGES, message)
        total_change = message[:, :-1]
        total_weight = message[:, -1:]
        self._unflatten(self._agreed + total_change / total_weight.clamp(min=TINY))
        self._agreed = self._flatten()
        self._weights = np.zeros_like(self._weights)

    def _flatten(self) -> Tensor:
        """Return the buffers as one row of doubles for each model."""
        rows = []
        for buffers in self._buffers:
            rows.append(torch.cat([buffer.flatten().double() for buffer in buffers]))
        return torch.stack(rows)

    def _unflatten(self, rows: Tensor) -> None:
        for buffers, row in zip(self._buffers, rows, strict=True):
            parts = row.split([buffer.numel() for buffer in buffers])
            for buffer, values in zip(buffers, parts, strict=True):
                set_buffer(buffer, values)
