"""Measured costs, and from them the time that an assignment takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aclmpi.engine.jobs import Job
from aclmpi.engine.rounds.sampling import ClientSampler, Hosting
from aclmpi.engine.scheduling.schedule import Assignment
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.engine.stepwise.work import shards
from aclmpi.models.state import parameter_count

SAMPLED_ROUNDS = 8


class Curve(NamedTuple):
    """Seconds at some ascending sizes. Past the last, its slope goes on."""

    sizes: np.ndarray
    seconds: np.ndarray

    def __call__(self, size: np.ndarray | float) -> np.ndarray:
        x, y = np.append(0, self.sizes), np.append(0, self.seconds)
        slope = max((y[-1] - y[-2]) / (x[-1] - x[-2]), y[-1] / x[-1] / 4)
        return np.interp(size, x, y) + slope * np.maximum(size - x[-1], 0)


class Network(NamedTuple):
    latency: float  # seconds for one hop of a reduction
    bandwidth: float  # bytes a second, for each rank

    def allreduce(self, size: float, ranks: int) -> float:
        """Reduce-scatter, then allgather (Rabenseifner's algorithm)."""
        return hops(ranks) * self.latency + traffic(size, ranks) / self.bandwidth if size else 0.0


def hops(ranks: int) -> int:
    return 2 * math.ceil(math.log2(ranks))


def traffic(size: float, ranks: int) -> float:
    """The bytes that each rank sends in a sum."""
    return 2 * (ranks - 1) / ranks * size


class ModelCosts(NamedTuple):
    """Seconds, for one architecture."""

    passes: Curve  # forward and backward, by examples
    stack: Curve  # a whole step at the last of those batches, by the models that step together
    update: float
    score: float  # of an example
    setup: float  # of building a model, and of packing it when it is finished
    jitter: float  # a step's standard deviation, as a share of it


@dataclass(frozen=True)
class Costs:
    models: list[ModelCosts]
    # By job and architecture: one batch of a client in every epoch of a round, by seats filled.
    rounds: dict[str, list[Curve]]
    network: Network
    read: float  # seconds for an example from the source


class Pace(NamedTuple):
    """Seconds a step."""

    compute: float
    communication: float


class Timer:
    """The cost model of one workload."""

    def __init__(self, workload: Workload, costs: Costs) -> None:
        self.workload, self.costs, self.config = workload, costs, workload.config
        self.parameters = list(map(parameter_count, workload.architectures.templates))
        self._paces: dict[object, Pace] = {}

    def seconds(self, assignment: Assignment) -> float:
        steps = assignment.last - assignment.first
        return steps * sum(self.pace(assignment)) + self.beside_steps(assignment)

    def pace(self, assignment: Assignment) -> Pace:
        key = (assignment.job, assignment.models, len(assignment.ranks), assignment.pinned)
        if key not in self._paces:
            job = self.workload.jobs[assignment.job]
            compute = self._round(job, assignment) if job.rounds else self._step(assignment)
            network = self.costs.network.allreduce(self.reduced(assignment), len(assignment.ranks))
            self._paces[key] = Pace(compute, network)
        return self._paces[key]

    def beside_steps(self, assignment: Assignment) -> float:
        """Setting up, and scoring."""
        workload, job = self.workload, self.workload.jobs[assignment.job]
        marks = sum(assignment.first < mark <= assignment.last for mark in job.marks)
        if job.rounds:
            each = np.array([costs.score for costs in self.costs.models])
            each = each[workload.architectures.of_client]
            return (
                marks * len(job.outputs) * float(workload.test_sizes @ each) / len(assignment.ranks)
            )
        costs = self.costs.models[workload.architecture(job.name, assignment.models[0])]
        users = np.concatenate([job.users[model] for model in assignment.models])
        tested = workload.test_sizes[users].sum() / np.clip(len(users), 1, len(assignment.ranks))
        return len(assignment.models) * costs.setup + marks * float(tested) * costs.score

    def model_bytes(self, assignment: Assignment) -> int:
        """Of the models' weights alone. For a round-based job, of the shared ones."""
        if rounds := self.workload.jobs[assignment.job].rounds:
            return 4 * self.parameters[0] * rounds.shared_models(self.config)
        architecture = self.workload.architecture(assignment.job, assignment.models[0])
        return 4 * self.parameters[architecture] * len(assignment.models)

    def reduced(self, assignment: Assignment) -> float:
        """Bytes summed over the team, as a mean over the steps."""
        stride = self.workload.jobs[assignment.job].stride
        return self.model_bytes(assignment) * (1 if stride == 1 else 2 / stride)

    def sharded(self, assignment: Assignment) -> bool:
        size = self.model_bytes(assignment) // (4 * len(assignment.models))
        device = self.workload.architectures.device
        return shards(size, len(assignment.ranks), device, self.workload.settings(assignment.job))

    def batches(self, assignment: Assignment) -> np.ndarray:
        """(models, ranks of the team): the examples of a step."""
        job, train, ranks = (
            self.workload.jobs[assignment.job],
            self.workload.settings(assignment.job),
            len(assignment.ranks),
        )
        holders, rows = self.workload.holders(assignment), []
        for model in assignment.models:
            support, alpha = job.feeders(model)
            counts = alpha * train.batch
            if train.gradient == "exact":
                counts = np.full(len(support), -(-train.batch // len(support)))
            if holders is None:
                rows.append(np.diff(np.arange(ranks + 1) * round(counts.sum()) // ranks))
            else:
                rows.append(np.bincount(holders[support], counts, ranks))
        return np.array(rows)

    def effort(self, job: Job) -> np.ndarray:
        """Each client's relative time in a round. With one architecture, no timing has a say."""
        each = np.array([float(curve(1)) for curve in self.costs.rounds[job.name]])
        return self.workload.sizes * (each / each[0])[self.workload.architectures.of_client]

    def hosting(self, assignment: Assignment) -> Hosting:
        return self.workload.hosting(assignment, self.effort(self.workload.jobs[assignment.job]))

    def rounds(self, assignment: Assignment, count: int) -> list[list[np.ndarray]]:
        """For each of its first `count` rounds, the clients of each rank of the team."""
        sampler = ClientSampler(self.workload.sizes, self.config.fed.share, self.config.seed)
        hosting, ranks = self.hosting(assignment), len(assignment.ranks)
        draws = map(sampler.draw, range(assignment.first, assignment.last)[:count])
        placed = ((drawn, hosting.places(drawn)) for drawn in draws)
        return [[drawn[places == rank] for rank in range(ranks)] for drawn, places in placed]

    def _step(self, assignment: Assignment) -> float:
        count, ranks = len(assignment.models), len(assignment.ranks)
        architecture = self.workload.architecture(assignment.job, assignment.models[0])
        costs, batches = self.costs.models[architecture], self.batches(assignment)
        if self.workload.architectures.stack_size(architecture) > 1 and count > 2:
            full = costs.passes.seconds[-1] + costs.update
            seconds = costs.stack(count) * (costs.passes(batches.max()) + costs.update) / full
        else:
            update = count * costs.update / (ranks if self.sharded(assignment) else 1)
            seconds = costs.passes(batches).sum(0).max() + update
        # A team goes at the pace of its slowest rank: about the mean of a normal maximum.
        return float(seconds) * (1 + costs.jitter * math.sqrt(math.log(ranks)) * 0.8)

    def _round(self, job: Job, assignment: Assignment) -> float:
        rounds = self.rounds(assignment._replace(first=0, last=job.steps), SAMPLED_ROUNDS)
        return float(np.mean([max(self._clients(job, own) for own in each) for each in rounds]))

    def _clients(self, job: Job, clients: np.ndarray) -> float:
        assert job.rounds
        seconds = 0.0
        for architecture, curve in enumerate(self.costs.rounds[job.name]):
            own = clients[self.workload.architectures.of_client[clients] == architecture]
            sizes, seats = np.sort(self.workload.sizes[own])[::-1], int(curve.sizes[-1])
            for first in range(0, len(sizes), seats):
                batches = -(-sizes[first] // self.config.fed.batch)
                seconds += batches * float(curve(len(sizes[first : first + seats])))
            if len(sizes):
                scored = job.rounds.scored_examples(self.config, sizes)
                seconds += scored * self.costs.models[architecture].score
        return seconds
