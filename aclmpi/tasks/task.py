"""What the engine and the commands ask of a task."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from aclmpi.data.features.encoding import Encoding
from aclmpi.data.targets import Numbers, Times
from aclmpi.tasks.classification import Classification
from aclmpi.tasks.metrics import Metric
from aclmpi.tasks.regression import Regression
from aclmpi.tasks.survival import Survival


class Task(Protocol):
    name: str
    width: int  # of a model's output
    record_width: int
    curve: str  # the name of the learning curve
    bins: int  # of the histogram of a client's held-out errors; 0 if the task needs none
    metrics: list[Metric]  # the first is the one by which runs and seeds are compared
    beside: Mapping[str, tuple[str, ...]]  # the metrics that are shown with a leading one

    def describe(self) -> str:
        """The target, in a few words."""

    def lead(self, label_counts: np.ndarray) -> str:
        """The metric by which a report judges the methods."""

    def offsets(self, counts: np.ndarray) -> np.ndarray:
        """What `label_prior` adds to the outputs of clients with these label counts."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One for each example: a negative log-likelihood, up to a scale and a constant."""

    def curvatures(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """About the trace of each loss's second derivative in the outputs."""

    def dispersion(self, mean_loss: float) -> float:
        """The loss that one unit of log likelihood amounts to, for a model that is this good."""

    def records(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """What is kept of each test example. The mean of the first column is the learning curve."""

    def histogram(self, records: np.ndarray) -> np.ndarray:
        """Of one client's held-out training examples."""

    def margins(self, histograms: np.ndarray, everyone: np.ndarray) -> np.ndarray:
        """Half the width of each of these clients' intervals, in the model's units."""

    def readout(self, outputs: Tensor) -> Tensor:
        """What the module of `load_model` returns."""

    def columns(
        self, outputs: Tensor, margins: np.ndarray, at: Sequence[float], notes: list[str]
    ) -> dict[str, Any]:
        """The columns of a prediction, by name. `at` has the times that the user asked for."""


def widened(records: np.ndarray, width: int) -> np.ndarray:
    """Formats 1 and 2 kept only the first column: whether each answer was right."""
    if records.ndim == 2:
        return records
    return np.column_stack([records, np.full((len(records), width - 1), np.nan)]).astype(np.float32)


def task_of(encoding: Encoding) -> Task:
    if isinstance(encoding.coding, Numbers):
        return Regression(encoding.coding)
    if isinstance(encoding.coding, Times):
        return Survival(encoding.coding)
    return Classification(encoding.labels)
