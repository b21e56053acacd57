"""The parts of a task that most tasks have no use for."""

import numpy as np
from torch import Tensor

from aclmpi.tasks.metrics import Metric


class PlainTask:
    width: int
    metrics: list[Metric]
    curve = "test_loss"
    bins = 0

    def lead(self, label_counts: np.ndarray) -> str:
        return self.metrics[0].name

    def offsets(self, counts: np.ndarray) -> np.ndarray:
        return np.zeros((*counts.shape[:-1], self.width), np.float32)

    def dispersion(self, mean_loss: float) -> float:
        return 1.0

    def histogram(self, records: np.ndarray) -> np.ndarray:
        return np.zeros(0)

    def margins(self, histograms: np.ndarray, everyone: np.ndarray) -> np.ndarray:
        return np.zeros(len(histograms))

    def readout(self, outputs: Tensor) -> Tensor:
        return outputs
