"""What a schedule will take: time, and each rank's work, bytes and memory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from aclmpi.engine.scheduling.costs import CostModel, Pace, allreduce_bytes
from aclmpi.engine.scheduling.measuring import measuring_seconds
from aclmpi.engine.scheduling.schedule import Assignment, Schedule

# The files that follow each method beside its models: a checkpoint, a log and partial results.
FILES_A_JOB = 4


@dataclass(frozen=True)
class Disk:
    """The speed of the disk that holds the run folder."""

    latency: float  # seconds for a file to be safely written
    bandwidth: float  # bytes a second


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What a schedule will take. The arrays have an entry for each rank."""

    seconds: float  # from the end of planning to the last stored model
    compute: float  # seconds of that, as a mean over the ranks; scoring included
    communication: float
    examples: np.ndarray  # trained on
    bytes_sent: np.ndarray
    model_bytes: np.ndarray  # held at one time
    data_bytes: np.ndarray


class _Totals:
    """Adds up what the assignments of a schedule take."""

    def __init__(self, cost_model: CostModel, disk: Disk, ranks: int) -> None:
        self.cost_model = cost_model
        self.disk = disk
        self.examples = np.zeros(ranks)
        self.bytes_sent = np.zeros(ranks)
        self.model_bytes = np.zeros(ranks)
        # These two are seconds summed over the ranks.
        self.compute = 0.0
        self.communication = 0.0
        self.writing_seconds = len(cost_model.workload.jobs) * FILES_A_JOB * disk.latency

    def add(self, assignment: Assignment, pace: Pace) -> None:
        cost_model = self.cost_model
        team = list(assignment.ranks)
        steps = assignment.steps
        self.compute += len(team) * (steps * pace.compute + cost_model.other_seconds(assignment))
        self.communication += len(team) * (steps * pace.communication)

        demands = cost_model.workload.kind_of(assignment).demands(assignment, cost_model)
        self.examples[team] += demands.examples
        self.model_bytes[team] = np.maximum(self.model_bytes[team], demands.memory_bytes)
        summed = cost_model.summed_bytes(assignment)
        self.bytes_sent[team] += steps * allreduce_bytes(summed, len(team))
        if assignment.successor is None:
            for file in demands.files:
                self._add_file(team[file.sender], file.size)
        else:  # the weights are handed over, with their momentum
            self.bytes_sent[team] += 2 * cost_model.model_bytes(assignment)

    def _add_file(self, sender: int, size: int) -> None:
        self.writing_seconds += self.disk.latency + size / self.disk.bandwidth
        if sender != 0:  # rank 0 writes it, so any other rank must mail it first
            self.bytes_sent[sender] += size
            self.writing_seconds += size / self.cost_model.costs.network.bandwidth


def forecast(
    schedule: Schedule,
    cost_model: CostModel,
    disk: Disk,
    *,
    measured_pace: Callable[[Assignment], Pace] | None = None,
) -> Forecast:
    """Return what a schedule will take, at the cost model's pace or at a measured one."""
    workload = cost_model.workload
    pace_of = measured_pace or cost_model.pace

    def duration(assignment: Assignment) -> float:
        stepping = assignment.steps * pace_of(assignment).total
        return stepping + cost_model.other_seconds(assignment)

    totals = _Totals(cost_model, disk, schedule.ranks)
    for assignment in schedule.assignments:
        totals.add(assignment, pace_of(assignment))

    measuring = 0.0
    if workload.has_choices:
        measuring = measuring_seconds(cost_model.costs, schedule.ranks)
    borrowed = workload.examples(workload.borrowed(schedule))
    reading = borrowed.max() * cost_model.costs.read
    owned = np.bincount(workload.owners, workload.sizes + workload.test_sizes, schedule.ranks)
    return Forecast(
        seconds=float(measuring + reading + schedule.seconds(duration) + totals.writing_seconds),
        compute=totals.compute / schedule.ranks,
        communication=totals.communication / schedule.ranks,
        examples=totals.examples,
        bytes_sent=totals.bytes_sent,
        model_bytes=totals.model_bytes,
        data_bytes=np.minimum((owned + borrowed) * workload.example_bytes, workload.held_bytes),
    )
