"""A run's record of every test example, and the metrics that follow from it."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from aclmpi.storage.folder import RunFolder
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.gains import Gains, paired_gains
from aclmpi.tasks.metrics import Metric, TestSet, summary
from aclmpi.tasks.registry import stored_task
from aclmpi.tasks.task import Task, widened


class Scored(NamedTuple):
    """One method's records, and each client's histogram of errors on held-out training rows."""

    records: np.ndarray
    errors: np.ndarray


def margins(task: Task, errors: np.ndarray) -> np.ndarray:
    return task.margins(errors, errors.sum(0))


def _whole(task: Task, scored: Scored, tests: TestSet) -> np.ndarray:
    """As a metric takes them."""
    return np.column_stack([scored.records, np.repeat(margins(task, scored.errors), tests.sizes)])


def results_of(task: Task, scored: Scored, tests: TestSet, every: bool = True) -> dict[str, Any]:
    """A method's scores in results.json: by `every` metric, or by the first."""
    records, metrics = _whole(task, scored, tests), task.metrics[: None if every else 1]
    found = {metric.name: summary(metric, records, tests) for metric in metrics}
    return task.headline_results(found) | {"metrics": found}


def store_scores(
    folder: RunFolder, task: Task, methods: dict[str, Scored], tests: TestSet | None
) -> None:
    """scores.npz has the records' first column, and records.npz the rest. Without `tests`, no
    example's is kept."""
    if tests is None:
        folder.write_arrays("records.npz", {f"{m}/errors": s.errors for m, s in methods.items()})
        return
    kind = task.score_type
    folder.write_arrays("scores.npz", {m: s.records[:, 0].astype(kind) for m, s in methods.items()})
    arrays = {} if tests.subjects is None else {"subjects": tests.subjects}
    for method, (records, errors) in methods.items():
        arrays |= {f"{method}/records": records[:, 1:], f"{method}/errors": errors}
    folder.write_arrays("records.npz", arrays)


class Scores:
    """Of a finished run. One of format 1 has accuracy alone."""

    def __init__(self, run: StoredRun) -> None:
        encoding = run.record["encoding"]
        self.run, self.task = run, stored_task(encoding["labels"], encoding.get("target", {}))
        self.complete = "task" in run.results
        self.metrics = {metric.name: metric for metric in self.task.metrics}
        self.first = self.task.metrics[0]
        self.lead = self.metrics[run.results.get("metric", self.first.name)]
        self._records: dict[str, np.ndarray] = {}

    @cached_property
    def tests(self) -> TestSet:
        subjects = self.run.arrays("records.npz", "subjects") if self.complete else {}
        return TestSet(np.array(self.run.record["test_sizes"]), subjects.get(""))

    def summary(self, method: str, metric: Metric) -> dict[str, Any]:
        found = self.run.methods[method]
        if self.complete:
            return found["metrics"][metric.name]
        return {"mean": found["accuracy"], "per_client": found["per_client"], "interval": None}

    def mean(self, method: str, metric: Metric) -> float:
        return float(np.array(self.summary(method, metric)["mean"], float))

    def merits(self, method: str, metric: Metric) -> np.ndarray:
        """Each client's value, negated if lower is better; or NaN."""
        return metric.sign * np.array(self.summary(method, metric)["per_client"], float)

    def worst(self, method: str, metric: Metric) -> float:
        return metric.sign * float(np.fmin.reduce(self.merits(method, metric)))

    def errors(self, method: str) -> np.ndarray:
        if not self.task.bins:
            return np.zeros((len(self.run.clients), 0))
        return self.run.arrays("records.npz", f"{method}/errors")[""]

    def records(self, method: str) -> np.ndarray:
        if method not in self._records:
            found = self.run.arrays("scores.npz")[method]
            if self.complete:
                rest = self.run.arrays("records.npz", f"{method}/records")[""]
                found = np.column_stack([found, rest])
            scored = Scored(widened(found, self.task.record_width), self.errors(method))
            self._records[method] = _whole(self.task, scored, self.tests)
        return self._records[method]

    def gains(self, method: str, over: str) -> Gains:
        return paired_gains(self.lead, self.records(method), self.records(over), self.tests)
