"""`aclmpi scale`: a whole config's training time by rank count, on the first n ranks of one job.

At each count, every rank times a few steps of the work that the real schedule gives it. The whole
time follows from those. Strong scaling keeps the batch and a round's clients; weak scaling
multiplies both with the ranks.
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from aclmpi.app.console import Console
from aclmpi.app.estimating.projection import (
    MAX_RANKS,
    MEASURING_SECONDS,
    Projection,
    doublings,
    measure_disk,
    project,
)
from aclmpi.app.running.preparation import Request, Setup, prepare_run
from aclmpi.config import Config
from aclmpi.distributed.devices import thread_share, usable_cores
from aclmpi.distributed.teams import Team, form_teams
from aclmpi.distributed.world import World
from aclmpi.engine.jobs import Work
from aclmpi.engine.scheduling.costs import Costs, Network, Pace
from aclmpi.engine.scheduling.forecast import Disk, Forecast, forecast
from aclmpi.engine.scheduling.measuring import measure
from aclmpi.engine.scheduling.probe import wait_for_device
from aclmpi.engine.scheduling.schedule import Assignment, Schedule
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.engine.training import WorkFactory
from aclmpi.methods.jobs import make_plans
from aclmpi.planning.plan import Plan
from aclmpi.reports.scaling import Point

REPEATS = 5
WARM_UP_STEPS = 2
# A projection's range allows for a network this many times faster, or slower.
NETWORK_DOUBT = 2.0
MIN_DOUBT = 0.05


class Study(NamedTuple):
    points: list[Point]
    threads: int
    network: Network | None  # if it was measured


def study(
    config: Config, counts: list[int], steps: int, out: Path, world: World, console: Console
) -> Study:
    """Collective; the result is whole on rank 0. Every count has the same threads a rank."""
    threads = thread_share(usable_cores(), world.on_this_host(usable_cores())[1])
    disk = world.on_root(lambda: measure_disk(out))
    plans: dict[str, Plan] = {}
    found, errors = Study([], threads, None), [MIN_DOUBT]
    for count in counts:
        with world.first(count) as ranks:
            if ranks is not None:
                with prepare_run(
                    config, ranks, Console(False) if plans else console, Request(threads=threads)
                ) as setup:
                    plans = plans or make_plans(setup.statistics(console.say))
                    workload = setup.workload(plans)
                    costs = measure(
                        workload, setup.data, setup.everyone, MAX_RANKS, MEASURING_SECONDS
                    )
                    for name, growth in (("strong", 1), ("weak", count / counts[0])):
                        if name == "strong" or growth > 1:
                            point, error = _measured(
                                _grown(workload, growth), setup, costs, disk, steps
                            )
                            errors.append(error)
                        found.points.append(point._replace(study=name))
        plans = world.broadcast(plans)
    if world.is_root and counts[-1] > 1:
        for ahead in doublings(workload, project(workload, counts[-1], costs, disk), disk):
            count = ahead.schedule.ranks
            grown = project(_grown(workload, count / counts[0]), count, costs, disk)
            for name, each in (("strong", ahead), ("weak", grown)):
                found.points.append(_projected(each, disk, max(errors))._replace(study=name))
        found = found._replace(network=costs.network)
    return found._replace(points=sorted(found.points))


def _grown(workload: Workload, growth: float) -> Workload:
    config = workload.config
    train = config.train.model_copy(update={"batch": round(config.train.batch * growth)})
    fed = config.fed.model_copy(update={"share": min(1, config.fed.share * growth)})
    return replace(workload, config=config.model_copy(update={"train": train, "fed": fed}))


def _point(workload: Workload, found: Forecast, low: float, high: float, projected: bool) -> Point:
    return Point(
        "",
        workload.ranks,
        workload.config.train.batch,
        max(job.steps for job in workload.jobs.values()),
        float(found.examples.sum()),
        found.seconds,
        low,
        high,
        found.compute,
        found.communication,
        float(found.model_bytes.max()),
        float(found.bytes_sent.max()),
        projected,
    )


def _projected(ahead: Projection, disk: Disk, doubt: float) -> Point:
    """`doubt` is the cost model's largest relative error at the measured counts."""

    def seconds(factor: float) -> float:
        def pace(assignment: Assignment) -> Pace:
            own = ahead.cost_model.pace(assignment)
            return replace(own, communication=own.communication * factor)

        return forecast(ahead.schedule, ahead.cost_model, disk, measured_pace=pace).seconds

    low, high = seconds(1 / NETWORK_DOUBT) / (1 + doubt), seconds(NETWORK_DOUBT) * (1 + doubt)
    return _point(ahead.cost_model.workload, ahead.forecast, low, high, True)


def _measured(
    workload: Workload, setup: Setup, costs: Costs, disk: Disk, steps: int
) -> tuple[Point, float]:
    """Collective. Also returns how far off the cost model may be, as a share."""
    world = setup.everyone.world
    p = project(workload, world.size, costs, disk)
    schedule, timer, modelled = p.schedule, p.cost_model, p.forecast
    with world.agreement():
        setup.data.borrow(np.flatnonzero(workload.borrowed(schedule)[world.rank]))
    timings: dict[object, list[np.ndarray]] = {}
    for own in world.allgather(_paces(workload, schedule, setup, steps)):
        for key, each in own.items():
            timings.setdefault(key, []).append(each)
    paces = {key: np.mean(each, 0) for key, each in timings.items()}

    def replayed(repeats: slice) -> Forecast:
        return forecast(
            schedule,
            timer,
            disk,
            measured_pace=lambda a: Pace(
                compute=paces[_kind(workload, a)][repeats, 0].mean(),
                communication=paces[_kind(workload, a)][repeats, 1].mean(),
            ),
        )

    found = replayed(slice(None))
    totals = [replayed(slice(i, i + 1)).seconds for i in range(REPEATS)]
    margin = float(stats.t.ppf(0.975, REPEATS - 1) * stats.sem(totals))
    point = _point(
        workload, found, max(found.seconds - margin, min(totals) / 2), found.seconds + margin, False
    )
    return point, (abs(modelled.seconds - found.seconds) + margin) / found.seconds


def _kind(workload: Workload, assignment: Assignment) -> object:
    """Assignments of one kind take the same time for a step."""
    return workload.kind_of(assignment).pace_key(workload, assignment)


def _paces(
    workload: Workload, schedule: Schedule, setup: Setup, steps: int
) -> dict[object, np.ndarray]:
    """Collective. For each kind of this rank's work, (REPEATS, 2): compute and communication."""
    everyone, make, found = (
        setup.everyone,
        WorkFactory(workload=workload, schedule=schedule, data=setup.data, base_models={}).create,
        {},
    )
    for stage in schedule.stages:
        with form_teams(stage.teams, everyone) as team:
            kinds = {_kind(workload, a): a for a in stage.of(everyone.world.rank)}
            for kind, assignment in kinds.items():
                own = team if len(assignment.ranks) > 1 else everyone.alone()
                found[kind] = _timed(make(assignment, own), own, steps)
            everyone.world.rest()
    return found


def _timed(work: Work, team: Team, steps: int) -> np.ndarray:
    job, reducer, timings = work.job, team.reducer, []
    warm_up, length = job.kind.trial_steps(job, steps)
    lengths = [warm_up] + [length] * REPEATS
    done = 1  # past anything that a method does only at its start
    for length in lengths:
        began, before = time.perf_counter(), reducer.communication
        for step in range(done, done + length):
            work.step(step % job.steps)
        wait_for_device(reducer.device)
        done, waited = done + length, reducer.communication - before
        timings.append(np.array([time.perf_counter() - began - waited, waited]) / max(length, 1))
    return np.array(timings[1:])
