"""What a schedule will take: time, and each rank's work, bytes and memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from aclmpi.engine.scheduling.costs import Pace, Timer, traffic
from aclmpi.engine.scheduling.measuring import measuring_seconds
from aclmpi.engine.scheduling.schedule import Assignment, Schedule
from aclmpi.engine.trainer.optimisers import OPTIMISERS
from aclmpi.models.scopes import Scopes

# The files that follow each method beside its models: a checkpoint, a log and partial results.
FILES_A_JOB = 4


class Disk(NamedTuple):
    latency: float  # seconds for a file to be safely written
    bandwidth: float


class Forecast(NamedTuple):
    seconds: float  # from the end of planning to the last stored model
    compute: float  # seconds of that, as a mean over the ranks; scoring included
    communication: float
    examples: np.ndarray  # that each rank trains on
    bytes_sent: np.ndarray
    model_bytes: np.ndarray  # that each holds at one time
    data_bytes: np.ndarray


def forecast(
    schedule: Schedule, timer: Timer, disk: Disk, pace: Callable[[Assignment], Pace] | None = None
) -> Forecast:
    """`pace` gives measured step times, in place of the cost model's."""
    workload, costs, pace = timer.workload, timer.costs, pace or timer.pace
    examples, sent, held = np.zeros((3, schedule.ranks))
    spent, writing = np.zeros(2), len(workload.jobs) * FILES_A_JOB * disk.latency
    for assignment in schedule.assignments:
        team, steps = list(assignment.ranks), assignment.last - assignment.first
        spent += len(team) * (
            steps * np.array(pace(assignment)) + [timer.beside_steps(assignment), 0]
        )
        rounds = workload.jobs[assignment.job].rounds
        trained, memory, files = (_rounds if rounds else _stepwise)(assignment, timer)
        examples[team] += trained
        held[team] = np.maximum(held[team], memory)
        sent[team] += steps * traffic(timer.reduced(assignment), len(team))
        if assignment.successor is not None:
            sent[team] += 2 * timer.model_bytes(assignment)
            continue
        for place, size in files:
            sent[team[place]] += size * (team[place] != 0)
            writing += (
                disk.latency
                + size / disk.bandwidth
                + size / costs.network.bandwidth * (team[place] != 0)
            )

    def duration(assignment: Assignment) -> float:
        steps = assignment.last - assignment.first
        return steps * sum(pace(assignment)) + timer.beside_steps(assignment)

    borrowed = workload.examples(workload.borrowed(schedule))
    own = np.bincount(workload.owners, workload.sizes + workload.test_sizes, schedule.ranks)
    choosing = measuring_seconds(costs, schedule.ranks) * (
        schedule.ranks > 1 and workload.movable.any()
    )
    seconds = choosing + borrowed.max() * costs.read + schedule.seconds(duration) + writing
    compute, communication = spent / schedule.ranks
    data = (own + borrowed) * workload.example_bytes
    return Forecast(float(seconds), compute, communication, examples, sent, held, data)


# For each rank of a team, its examples and its memory; and who sends each file, and its size.
Needs = tuple[np.ndarray, np.ndarray, list[tuple[int, int]]]


def _stepwise(assignment: Assignment, timer: Timer) -> Needs:
    workload, ranks, size = timer.workload, len(assignment.ranks), timer.model_bytes(assignment)
    job, train = workload.jobs[assignment.job], workload.settings(assignment.job)
    divided = OPTIMISERS[train.optimizer].buffers + bool(job.base and train.weight_decay)
    whole = 2 + bool(job.patience) + bool(job.members)
    memory = size * (whole + divided / (ranks if timer.sharded(assignment) else 1))
    holders = None if job.members else workload.holders(assignment)
    senders = [0 if holders is None else holders[job.users[m][0]] for m in assignment.models]
    examples = timer.batches(assignment).sum(0) * (assignment.last - assignment.first)
    return examples, np.full(ranks, memory), [(place, size // len(senders)) for place in senders]


def _rounds(assignment: Assignment, timer: Timer) -> Needs:
    workload, config, ranks = timer.workload, timer.config, len(assignment.ranks)
    method, architectures = workload.jobs[assignment.job].rounds, workload.architectures
    assert method
    rounds, steps = timer.rounds(assignment, 100), assignment.last - assignment.first
    examples = np.array([[workload.sizes[own].sum() for own in each] for each in rounds]).mean(0)
    sizes = 4 * np.array(timer.parameters)[architectures.of_client]
    template = architectures.templates[0]
    own = 4 * len(Scopes(template).columns(method.own_places(template)))
    homes, curves = timer.hosting(assignment).homes, timer.costs.rounds[assignment.job]
    kept = np.bincount(homes, sizes if method.keeps_models else np.full(len(sizes), own), ranks)
    seats = sum(
        12 * count * curve.sizes[-1] for count, curve in zip(timer.parameters, curves, strict=False)
    )
    files = [(homes[0], sizes[0])] * (0 if own else method.shared_models(config))
    if own or method.keeps_models:
        files += zip(homes, sizes, strict=True)
    memory = seats + 2 * timer.model_bytes(assignment) + kept
    return examples * steps * method.epochs(config), memory, files
