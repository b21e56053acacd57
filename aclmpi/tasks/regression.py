"""Predicting a number, with a conformal interval from the errors on held-out training examples."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aclmpi.data.targets import Numbers
from aclmpi.tasks.base import PlainTask
from aclmpi.tasks.metrics import Estimate, Metric, mean_of

# A record's columns, in standardised units.
LOSS, TARGET, PREDICTION, MARGIN = range(4)
COVERAGE = 0.9
# Of the bins for absolute errors, each about 6% wider than the last.
EDGES = np.append(0, np.geomspace(1e-5, 100, 256))
# A client's own errors are joined by so many that are like everyone's.
BORROWED_ERRORS = 30
# Stands for the next error, in case too few are known: it is taken to be this large.
UNSEEN_ERROR = 3.0


class Regression(PlainTask):
    name, width, record_width, bins = "regression", 1, 3, len(EDGES) - 1
    beside: Mapping[str, tuple[str, ...]] = MappingProxyType({"rmse": ("mae", "coverage")})

    def __init__(self, target: Numbers) -> None:
        self.target, sizes = target, (0, math.inf)
        digits = max(0, 3 - math.floor(math.log10(target.std * 3)))
        self.metrics = [
            Metric("rmse", "RMSE", self._rmse, False, sizes, digits=digits),
            Metric("mae", "MAE", self._mae, False, sizes, digits=digits),
            Metric("r2", "R²", _r2, bounds=(-math.inf, 1)),
            Metric("coverage", "coverage", _coverage, percent=True),
        ]

    def describe(self) -> str:
        return "regression"

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs[:, 0] - targets).square() / 2

    def curvatures(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.ones_like(outputs[:, 0])

    def dispersion(self, mean_loss: float) -> float:
        return 2 * mean_loss

    def records(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.column_stack([self.losses(outputs, targets), targets, outputs])

    def histogram(self, records: np.ndarray) -> np.ndarray:
        return np.histogram(np.abs(_errors(records)).clip(max=EDGES[-1]), EDGES)[0]

    def margins(self, histograms: np.ndarray, everyone: np.ndarray) -> np.ndarray:
        prior = everyone + np.histogram(UNSEEN_ERROR, EDGES)[0]
        counts = (histograms + BORROWED_ERRORS * prior / prior.sum()).cumsum(1)
        return np.array([np.interp(COVERAGE * row[-1], np.append(0, row), EDGES) for row in counts])

    def readout(self, outputs: Tensor) -> Tensor:
        # As tensors, since ONNX would round plain numbers to float32.
        mean, std = torch.tensor([self.target.mean, self.target.std], dtype=outputs.dtype)
        return outputs * std + mean

    def columns(
        self, outputs: Tensor, margins: np.ndarray, at: Sequence[float], notes: list[str]
    ) -> dict[str, Any]:
        values, margins = self.readout(outputs.double())[:, 0].numpy(), margins * self.target.std
        return {"prediction": values, "lower": values - margins, "upper": values + margins}

    def _rmse(self, records: np.ndarray) -> Estimate:
        from sklearn.metrics import root_mean_squared_error

        value = float(root_mean_squared_error(records[:, TARGET], records[:, PREDICTION]))
        influence = np.square(_errors(records)) / 2 / max(value, 1e-30)
        return Estimate(value * self.target.std, influence * self.target.std)

    def _mae(self, records: np.ndarray) -> Estimate:
        return mean_of(np.abs(_errors(records)) * self.target.std)


def _errors(records: np.ndarray) -> np.ndarray:
    return records[:, TARGET] - records[:, PREDICTION]


def _r2(records: np.ndarray) -> Estimate | None:
    from sklearn.metrics import r2_score

    targets = records[:, TARGET]
    if np.ptp(targets) == 0:
        return None
    value, spread = (
        float(r2_score(targets, records[:, PREDICTION])),
        (targets - targets.mean()) ** 2,
    )
    return Estimate(value, ((1 - value) * spread - np.square(_errors(records))) / spread.mean())


def _coverage(records: np.ndarray) -> Estimate:
    return mean_of((np.abs(_errors(records)) <= records[:, MARGIN]).astype(np.float64))
