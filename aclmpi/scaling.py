"""Strong and weak scaling of the training step, measured on the first n ranks of one job.

Strong scaling keeps the global batch; weak scaling keeps each rank's part of it.
"""

import math
import statistics
import time
from typing import NamedTuple

import numpy as np
import torch

from aclmpi.algorithms import IN_ROUNDS, make_plans
from aclmpi.algorithms.survey import Survey
from aclmpi.config import Config
from aclmpi.console import Console
from aclmpi.errors import InputError
from aclmpi.parallel.devices import thread_share, usable_cores
from aclmpi.parallel.reducer import Reducer
from aclmpi.parallel.world import World
from aclmpi.preparation import prepared
from aclmpi.results.stored import PREFERRED
from aclmpi.training.bench import Bench
from aclmpi.training.cohort import parameter_count
from aclmpi.training.wave import Job, Wave, next_wave

STUDIES = ("strong", "weak")
REPEATS = 5
WARM_UP_STEPS = 2


class Point(NamedTuple):
    """Seconds a step, and their parts as means over the ranks."""

    study: str
    ranks: int
    batch: int
    compute: float
    communication: float
    waiting: float
    projected: bool = False

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.waiting


class Network(NamedTuple):
    latency: float  # seconds for one hop of a reduction
    bandwidth: float  # bytes a second, for each rank

    def allreduce(self, size: int, ranks: int) -> float:
        """Reduce-scatter, then allgather (Rabenseifner's algorithm)."""
        return _hops(ranks) * self.latency + 2 * (ranks - 1) / ranks * size / self.bandwidth


class Study(NamedTuple):
    method: str
    models: int
    threads: int
    points: list[Point]
    network: Network | None


def _hops(ranks: int) -> int:
    return 2 * math.ceil(math.log2(ranks))


class Workload(NamedTuple):
    """What every rank count trains: the first wave of one method's models."""

    job: Job
    models: list[int]
    size: int  # bytes that a step may have to reduce
    fixed: float  # seconds of compute that every rank repeats, whatever its part of the batch


def study(config: Config, counts: list[int], steps: int, world: World, console: Console) -> Study:
    """Collective; the result is whole on rank 0. Every count has the same threads a rank."""
    weighted = [method for method in config.methods if method not in IN_ROUNDS]
    if not weighted:
        raise InputError(
            "scale times the weighted trainer's step. Add a method such as centralized."
        )
    method = next((m for m in PREFERRED if m in weighted), weighted[-1])
    config = config.model_copy(update={"methods": [method]})
    threads = thread_share(usable_cores(), world.on_this_host(usable_cores())[1])
    points: list[Point] = []
    work, network = None, None
    for count in counts:
        with world.first(count) as ranks:
            if ranks is not None:
                with prepared(config, ranks, Console(False) if work else console, threads) as bench:
                    work = work or _workload(bench, steps, console)
                    points += _both(bench, work, count / counts[0], steps)
                    if count == counts[-1] > 1:
                        network = _network(bench.reducer, work.size)
        work = world.broadcast(work)
    assert work
    if network:
        size = work.size / config.train.local_steps
        points += projections(points, network, size, work.fixed, len(work.job.groups))
    return Study(method, len(work.models), threads, sorted(points), network)


def _workload(bench: Bench, steps: int, console: Console) -> Workload:
    ((method, plan),) = make_plans(Survey(bench, console.say)).items()
    job = Job(
        method,
        plan.groups,
        plan.weights,
        10**9,
        bench.config.train.lr / 100,
        bool(plan.label_prior),
    )
    models = next_wave(bench, job, list(range(plan.weights.shape[0])))
    mixing = int((np.diff(plan.weights.indptr)[models] > 1).sum())
    fixed = _measure(bench, job, models, "strong", bench.world.size, steps).compute
    return Workload(job, models, 4 * parameter_count(bench.model) * mixing, fixed)


def _both(bench: Bench, work: Workload, growth: float, steps: int) -> list[Point]:
    batch = bench.config.train.batch
    strong = _measure(bench, work.job, work.models, "strong", batch, steps)
    if growth == 1:
        return [strong, strong._replace(study="weak")]
    return [strong, _measure(bench, work.job, work.models, "weak", round(batch * growth), steps)]


def _measure(bench: Bench, job: Job, models: list[int], name: str, batch: int, steps: int) -> Point:
    """The median of several timings of `steps` steps."""
    original, reducer, world = bench.config, bench.reducer, bench.world
    bench.config = original.model_copy(
        update={"train": original.train.model_copy(update={"batch": batch})}
    )
    steps = -(-steps // original.train.local_steps) * original.train.local_steps
    wave, done, timings = Wave(bench, job, models), 0, []
    reducer.time_waiting = True
    for length in [WARM_UP_STEPS] + [steps] * REPEATS:
        world.comm.Barrier()
        began, reducer.communication, reducer.waiting = time.perf_counter(), 0.0, 0.0
        for step in range(done, done + length):
            wave.step(step)
        reducer.finish()
        done, seconds = done + length, time.perf_counter() - began
        parts = [
            seconds - reducer.communication - reducer.waiting,
            reducer.communication,
            reducer.waiting,
        ]
        timings.append(world.sum(np.array(parts)) / world.size / length)
    bench.config = original
    return Point(name, world.size, batch, *sorted(timings[1:], key=sum)[REPEATS // 2].tolist())


def _network(reducer: Reducer, size: int) -> Network:
    def seconds(values: int) -> float:
        message, timings = torch.zeros(values, device=reducer.device), []
        for _ in range(15):
            reducer.communication = 0.0
            reducer.sum(message)
            timings.append(reducer.communication)
        return statistics.median(timings)

    ranks, size = reducer.world.size, max(size, 2**20)
    short, long = seconds(1), seconds(size // 4)
    return Network(
        short / _hops(ranks), 2 * (ranks - 1) / ranks * size / max(long - short, long / 2)
    )


def projections(
    points: list[Point], network: Network, size: float, fixed: float, clients: int
) -> list[Point]:
    """Three doublings past the largest count. No more ranks than clients can share the work.

    `fixed` is the compute that every rank repeats, measured with one example a rank. The rest
    follows a rank's part of the batch, and waiting stays in proportion to compute.
    """
    projected = []
    for name in STUDIES:
        last = max((p for p in points if p.study == name), key=lambda p: p.ranks)
        repeated = min(fixed, last.compute)
        for ranks in (2 * last.ranks, 4 * last.ranks, 8 * last.ranks):
            batch = last.batch * (ranks // last.ranks if name == "weak" else 1)
            load = batch / min(ranks, clients) / (last.batch / min(last.ranks, clients))
            compute = repeated + (last.compute - repeated) * load
            communication = network.allreduce(int(size), ranks) if size else 0.0
            waiting = last.waiting * compute / last.compute
            projected.append(Point(name, ranks, batch, compute, communication, waiting, True))
    return projected
