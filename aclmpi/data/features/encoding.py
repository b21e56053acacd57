"""How stored examples become a model's input, and its outputs become labels again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aclmpi.data.features.vocabulary import Vocabulary
from aclmpi.tasks.registry import stored_task
from aclmpi.tasks.task import Task

# A rare value of a nearly constant feature would otherwise be hundreds of deviations out.
MAX_DEVIATIONS = 10.0


class NewData(NamedTuple):
    """Examples for a finished run. `ids` say which `kind` of thing each is: line, file or row."""

    x: np.ndarray
    y: np.ndarray | None  # as the source has them; `Task.encode` makes a model's targets
    kind: str
    ids: list[Any]
    clients: np.ndarray | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Encoding:
    """`shape` is that of a stored example: (features,) or (height, width, channels).

    `mean` and `std` run along its last axis. `reader` is what the source needs in order to read
    new files as it read the training data. `target` is what the task stores.
    """

    source: str
    labels: list[Any]
    shape: list[int]
    mean: list[float]
    std: list[float]
    crop: int | None = None
    reader: dict[str, Any] = field(default_factory=dict)
    target: dict[str, Any] = field(default_factory=dict)
    bounds: list[float] | None = None  # that inputs are clipped to, before they are scaled

    @property
    def raw_shape(self) -> list[int]:
        """Of an example before any backbone."""
        return self.reader.get("backbone", {}).get("shape", self.shape)

    @cached_property
    def task(self) -> Task:
        """The run's task, fitted to its training targets."""
        return stored_task(self.labels, self.target)

    @property
    def coding(self) -> Task:  # TRANSITION
        return self.task

    @property
    def input_shape(self) -> tuple[int, ...]:
        """What a model takes: (features,) or (channels, height, width)."""
        if len(self.shape) == 1:
            return (self.shape[0],)
        height, width, channels = self.shape
        return (channels, self.crop or height, self.crop or width)

    @cached_property
    def text(self) -> Vocabulary | None:
        """If there is one, an example ends in `text.length` token numbers, which are not scaled."""
        return Vocabulary(**self.reader["text"]) if "text" in self.reader else None

    def prepare(
        self, x: Tensor, corners: Tensor | None = None, channels_last: bool = True
    ) -> Tensor:
        """Crop and standardise a batch. `corners` (n, 2) in [0, 1) places each crop."""
        if self.crop:
            x = self._cropped(x, self.crop, corners)
        if x.device not in self._scales:
            moments = torch.tensor([self.mean, self.std], dtype=torch.float32, device=x.device)
            self._scales[x.device] = moments[0], 1 / moments[1]
        mean, scale = self._scales[x.device]
        x = x.to(torch.float32, copy=True)
        measured = x[:, : -self.text.length] if self.text else x
        if self.bounds:
            measured.clamp_(*self.bounds)
        x.sub_(mean).mul_(scale)
        if x.ndim == 2:
            measured.clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)
            return x.contiguous()
        x = x.permute(0, 3, 1, 2)
        return x if channels_last else x.contiguous()

    @cached_property
    def _scales(self) -> dict[torch.device, tuple[Tensor, Tensor]]:
        return {}

    def _cropped(self, x: Tensor, side: int, corners: Tensor | None) -> Tensor:
        spare_rows, spare_columns = self.shape[0] - side, self.shape[1] - side
        if corners is None:
            top, left = spare_rows // 2, spare_columns // 2
            return x[:, top : top + side, left : left + side]
        span = torch.arange(side, device=x.device)
        rows = (corners[:, :1] * (spare_rows + 1)).long().clamp(max=spare_rows) + span
        columns = (corners[:, 1:] * (spare_columns + 1)).long().clamp(max=spare_columns) + span
        examples = torch.arange(len(x), device=x.device)
        return x[examples[:, None, None], rows[:, :, None], columns[:, None, :]]
