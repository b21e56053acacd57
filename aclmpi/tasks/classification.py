"""Predicting one of some classes, from a logit for each."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from aclmpi.data.encoding import NewData
from aclmpi.tasks.predictions import Predictions
from aclmpi.tasks.scores import per_client


class Classification:
    def __init__(self, classes: list[Any]) -> None:
        self.classes, self.width = classes, len(classes)

    def describe(self) -> str:
        return f"{self.width} classes"

    def offsets(self, counts: np.ndarray) -> np.ndarray:
        """Log frequencies, of the counts + 0.5."""
        return np.log((counts + 0.5) / (counts + 0.5).sum(-1, keepdims=True)).astype(np.float32)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets, reduction="none")

    def records(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.argmax(1) == targets

    def blank_records(self, count: int) -> np.ndarray:
        return np.zeros(count, bool)

    def metrics(self, records: np.ndarray, test_sizes: np.ndarray) -> dict[str, Any]:
        """A client without test examples has None, and no part in the mean."""
        scores = per_client(records, test_sizes)
        listed = [None if np.isnan(score) else score for score in scores.tolist()]
        return {"accuracy": float(np.nanmean(scores)), "per_client": listed}

    def predictions(
        self, outputs: Tensor, clients: list[str], data: NewData, notes: list[str]
    ) -> Predictions:
        labels = [self.classes[number] for number in outputs.argmax(1).tolist()]
        probabilities = outputs.softmax(1).numpy()
        return Predictions(labels, probabilities, self.classes, clients, data.ids, notes)

    def columns(self, found: Predictions) -> tuple[list[str], Iterator[list[object]]]:
        entries = zip(found.labels, found.probabilities, strict=True)
        rows = ([label, *p.astype(float).round(6).tolist()] for label, p in entries)
        return ["prediction", *(f"p({label})" for label in self.classes)], rows
