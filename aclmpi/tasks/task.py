"""What the engine and the commands ask of a task."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from aclmpi.data.encoding import Encoding, NewData
from aclmpi.tasks.classification import Classification
from aclmpi.tasks.predictions import Predictions


class Task(Protocol):
    width: int  # of a model's output

    def describe(self) -> str:
        """The target, in a few words."""

    def offsets(self, counts: np.ndarray) -> np.ndarray:
        """What `label_prior` adds to the outputs of clients with these label counts."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One for each example."""

    def records(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """What is kept of each test example. Its mean over clients is the learning curve."""

    def blank_records(self, count: int) -> np.ndarray: ...

    def metrics(self, records: np.ndarray, test_sizes: np.ndarray) -> dict[str, Any]:
        """A method's part of results.json. `records` has all clients', one after another."""

    def predictions(
        self, outputs: Tensor, clients: list[str], data: NewData, notes: list[str]
    ) -> Predictions: ...

    def columns(self, found: Predictions) -> tuple[list[str], Iterator[list[object]]]:
        """The header and the rows of what follows each example's name and client."""


def task_of(encoding: Encoding) -> Task:
    return Classification(encoding.labels)
