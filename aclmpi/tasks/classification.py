"""Predicting one of some classes, from a logit for each."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.tasks.base import PlainTask
from aclmpi.tasks.metrics import Estimate, Metric, mean_of

# A record's columns. With few enough classes, the probability of each follows.
CORRECT, TARGET, LOSS, CONFIDENCE, PROBABILITIES = range(5)
MAX_RANKED_CLASSES = 20
# Of clients times classes, each of which takes a ranking of its own.
MAX_RANKINGS = 2000
CALIBRATION_BINS = 10
# Where one class has this share, accuracy says little.
LOPSIDED = 2 / 3


class Classification(PlainTask):
    name, curve = "classification", "accuracy"
    beside: Mapping[str, tuple[str, ...]] = MappingProxyType(
        {"log_loss": ("auroc", "balanced_accuracy")}
    )

    def __init__(self, classes: list[Any]) -> None:
        self.classes, self.width = classes, len(classes)
        self.ranked = self.width if self.width <= MAX_RANKED_CLASSES else 0
        self.record_width = PROBABILITIES + self.ranked
        most = MAX_RANKINGS / self.width if self.width > 2 else math.inf
        self.metrics = [
            Metric("accuracy", "accuracy", lambda r: mean_of(r[:, CORRECT]), percent=True),
            Metric("log_loss", "log loss", lambda r: mean_of(r[:, LOSS]), False, (0, math.inf)),
            Metric("auroc", "AUROC", partial(self._each_class, _auroc), max_clients=most),
            Metric("auprc", "AUPRC", partial(self._each_class, _auprc), max_clients=most),
            Metric("balanced_accuracy", "balanced accuracy", _balanced_accuracy, percent=True),
            Metric("calibration_error", "calibration error", self._calibration_error, False),
        ]

    def describe(self) -> str:
        return f"{self.width} classes"

    def lead(self, label_counts: np.ndarray) -> str:
        lopsided = label_counts.sum(0).max() >= LOPSIDED * label_counts.sum()
        return "log_loss" if lopsided else "accuracy"

    def offsets(self, counts: np.ndarray) -> np.ndarray:
        """Log frequencies, of the counts + 0.5."""
        return np.log((counts + 0.5) / (counts + 0.5).sum(-1, keepdims=True)).astype(np.float32)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets, reduction="none")

    def curvatures(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return 1 - outputs.softmax(1).square().sum(1)

    def records(self, outputs: Tensor, targets: Tensor) -> Tensor:
        chances = outputs.softmax(1)
        first = (outputs.argmax(1) == targets, targets, self.losses(outputs, targets))
        return torch.column_stack([*first, chances.amax(1), chances[:, : self.ranked]])

    def columns(
        self, outputs: Tensor, margins: np.ndarray, at: Sequence[float], notes: list[str]
    ) -> dict[str, Any]:
        chances = zip(self.classes, outputs.softmax(1).numpy().T, strict=True)
        labels = [self.classes[number] for number in outputs.argmax(1).tolist()]
        return {"prediction": labels} | {f"p({label})": column for label, column in chances}

    def forecasts(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Chances, and whether each came true: of the second of two classes, or of the answer."""
        if self.width == 2:
            return records[:, PROBABILITIES + 1], records[:, TARGET]
        return records[:, CONFIDENCE], records[:, CORRECT]

    def _calibration_error(self, records: np.ndarray) -> Estimate | None:
        """The mean gap between chance and frequency, over bins of equal width."""
        chances, outcomes = self.forecasts(records)
        if np.isnan(chances).any():
            return None
        bins = (chances * CALIBRATION_BINS).astype(np.int64).clip(max=CALIBRATION_BINS - 1)
        return mean_of(np.sign(np.bincount(bins, outcomes - chances))[bins] * (outcomes - chances))

    def _each_class(
        self, ranking: Callable[[np.ndarray, np.ndarray], Estimate], records: np.ndarray
    ) -> Estimate | None:
        """Of the second of two classes; or the mean over the classes present, each against all."""
        present = np.unique(records[:, TARGET])
        if not self.ranked or len(present) < 2 or np.isnan(present).any():
            return None
        found = [
            ranking(records[:, TARGET] == number, records[:, PROBABILITIES + int(number)])
            for number in present[self.width == 2 :]
        ]
        values, influences = zip(*found, strict=True)
        return Estimate(float(np.mean(values)), np.mean(influences, 0))


def _auroc(positive: np.ndarray, chances: np.ndarray) -> Estimate:
    """The influences are DeLong's."""
    from sklearn.metrics import roc_auc_score

    def above(others: np.ndarray) -> np.ndarray:
        ordered = np.sort(others)
        ends = np.searchsorted(ordered, chances) + np.searchsorted(ordered, chances, "right")
        return ends / 2 / len(others)

    value, share = float(roc_auc_score(positive, chances)), positive.mean()
    beaten, beating = above(chances[~positive]), 1 - above(chances[positive])
    return Estimate(
        value, np.where(positive, (beaten - value) / share, (beating - value) / (1 - share))
    )


def _auprc(positive: np.ndarray, chances: np.ndarray) -> Estimate:
    """Average precision. An example also moves the precision at each positive below it."""
    from sklearn.metrics import average_precision_score

    value, own = float(average_precision_score(positive, chances)), np.sort(chances[positive])
    flagged = len(chances) - np.searchsorted(np.sort(chances), own)
    precisions = (len(own) - np.searchsorted(own, own)) / flagged
    below = np.searchsorted(own, chances, "right")
    raised, lowered = (np.append(0, np.cumsum(top / flagged))[below] for top in (1, precisions))
    influence = positive * (precisions[below - 1] - value + raised) - lowered
    return Estimate(value, influence / positive.mean())


def _balanced_accuracy(records: np.ndarray) -> Estimate | None:
    from sklearn.metrics import balanced_accuracy_score

    if np.isnan(records[:, TARGET]).any():
        return None
    _, classes, counts = np.unique(records[:, TARGET], return_inverse=True, return_counts=True)
    correct = records[:, CORRECT]
    value = balanced_accuracy_score(classes, np.where(correct > 0, classes, -1))
    errors = correct - (np.bincount(classes, correct) / counts)[classes]
    return Estimate(float(value), errors * len(records) / counts[classes] / len(counts))
