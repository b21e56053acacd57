"""The time and the memory of a whole run, as it was launched and on other numbers of ranks."""

import resource
import sys
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from aclmpi.app.estimating.projection import (
    MAX_RANKS,
    MEASURING_SECONDS,
    Projection,
    doublings,
    measure_disk,
    project,
    project_compressed,
)
from aclmpi.app.running.preparation import Setup
from aclmpi.data.spool import SpooledInputs
from aclmpi.engine.scheduling.costs import Costs
from aclmpi.engine.scheduling.measuring import measure
from aclmpi.engine.scheduling.workload import Workload

# The recommended count is the fastest that uses its ranks at least this well.
MIN_EFFICIENCY = 0.7


@dataclass(frozen=True, kw_only=True)
class LaunchEstimate:
    """What a run would take if launched in one way. Its fields are keys of results.json."""

    ranks: int
    threads: int  # of each rank
    seconds: float
    memory_bytes: int  # of the rank that needs most


@dataclass(frozen=True, kw_only=True)
class _Measurements:
    """All that an estimate rests on."""

    threads: int  # of each rank, as launched
    costs: Costs  # with those threads
    advised_threads: int  # 1 on CPUs, where each core is best given a rank
    advised_costs: Costs
    seconds_before: float  # of loading and planning
    base_bytes: int  # beside a rank's data: the libraries, one model and its activations
    planning_bytes: int  # the same at the peak of planning

    def estimate(self, projection: Projection, threads: int) -> LaunchEstimate:
        forecast = projection.forecast
        training_bytes = (self.base_bytes + forecast.data_bytes + forecast.model_bytes).max()
        return LaunchEstimate(
            ranks=projection.ranks,
            threads=threads,
            seconds=self.seconds_before + forecast.seconds,
            memory_bytes=int(max(training_bytes, self.planning_bytes)),
        )


def estimate_run(
    setup: Setup, workload: Workload, *, seconds_before: float, folder: Path
) -> dict[str, Any]:
    """Return the `estimate` of a plan's results. Every rank must call it.

    Loading and planning are taken to last `seconds_before` on any number of ranks. The disk is
    timed in `folder`.
    """
    measurements = _measure(setup, workload, seconds_before)
    return setup.everyone.world.on_root(partial(_work_out, workload, measurements, folder))


def _measure(setup: Setup, workload: Workload, seconds_before: float) -> _Measurements:
    world = setup.everyone.world
    measure_costs = partial(
        measure, workload, setup.data, setup.everyone, MAX_RANKS, MEASURING_SECONDS
    )
    planning_peak = _peak_bytes()
    threads = torch.get_num_threads()
    costs = measure_costs()
    advised_costs = costs
    on_gpu = setup.data.device.type == "cuda"
    if max(world.allgather(threads)) > 1 and not on_gpu:
        torch.set_num_threads(1)
        advised_costs = measure_costs()
        torch.set_num_threads(threads)

    federation = setup.data.federation
    parts = (federation.train.x, federation.test.x)
    data_bytes = sum(x.nbytes for x in parts if not isinstance(x, SpooledInputs))
    return _Measurements(
        threads=threads,
        costs=costs,
        advised_threads=threads if on_gpu else 1,
        advised_costs=advised_costs,
        seconds_before=seconds_before,
        base_bytes=max(world.allgather(_peak_bytes() - data_bytes)),
        planning_bytes=max(world.allgather(planning_peak - data_bytes)),
    )


def _work_out(workload: Workload, measured: _Measurements, folder: Path) -> dict[str, Any]:
    disk = measure_disk(folder)
    on_one_rank = project(workload, 1, measured.advised_costs, disk)
    projections = [on_one_rank, *doublings(workload, on_one_rank, disk)]
    by_ranks = [measured.estimate(each, measured.advised_threads) for each in projections]
    serial_seconds = by_ranks[0].seconds
    efficient = [
        each for each in by_ranks if MIN_EFFICIENCY * each.ranks * each.seconds <= serial_seconds
    ]
    as_launched = project(workload, workload.ranks, measured.costs, disk)
    compressed = project_compressed(workload, as_launched, disk)
    return {
        "as_launched": asdict(measured.estimate(as_launched, measured.threads)),
        "by_ranks": [asdict(each) for each in by_ranks],
        "recommended": asdict(efficient[-1]),
        "network_measured": workload.ranks > 1,
        "compressed": compressed and asdict(measured.estimate(compressed, measured.threads)),
    }


def _peak_bytes() -> int:
    """Return the most memory that this process has held so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts in kibibytes
