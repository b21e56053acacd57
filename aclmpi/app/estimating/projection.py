"""What `plan` and `scale` share: schedules and forecasts for rank counts that are not running."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from aclmpi.engine.scheduling.costs import Costs, Timer
from aclmpi.engine.scheduling.forecast import Disk, Forecast, forecast
from aclmpi.engine.scheduling.schedule import Schedule
from aclmpi.engine.scheduling.scheduler import Scheduler
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.storage.files import write_bytes

MAX_RANKS = 1024
# For each architecture. A run takes less, since it only compares costs with each other.
MEASURING_SECONDS = 2.0
# One more doubling must be this much faster, or its new ranks count as idle.
MIN_SPEED_UP = 1.05


class Projection(NamedTuple):
    schedule: Schedule
    timer: Timer
    forecast: Forecast


def project(workload: Workload, ranks: int, costs: Costs, disk: Disk) -> Projection:
    workload = workload.on(ranks)
    schedule, timer = Scheduler(workload, costs).schedule(), Timer(workload, costs)
    return Projection(schedule, timer, forecast(schedule, timer, disk))


def doublings(workload: Workload, start: Projection, disk: Disk) -> Iterator[Projection]:
    """Of the ranks, for as long as all would have work; then the most that would."""
    last, costs = start, start.timer.costs
    while 2 * last.schedule.ranks <= MAX_RANKS:
        found = project(workload, 2 * last.schedule.ranks, costs, disk)
        full = found.schedule.busy_ranks == found.schedule.ranks
        if not full:
            found = project(
                workload, max(found.schedule.busy_ranks, last.schedule.ranks), costs, disk
            )
        if last.forecast.seconds < MIN_SPEED_UP * found.forecast.seconds:
            return
        yield (last := found)
        if not full:
            return


def measure_disk(folder: Path) -> Disk:
    """By writing in `folder` as a run would."""

    def seconds(size: int) -> float:
        data, began = bytes(size), time.perf_counter()
        write_bytes(folder / ".probe", data)
        (folder / ".probe").unlink()
        return time.perf_counter() - began

    short, long = (sorted(seconds(size) for _ in range(3))[1] for size in (1, 2**22))
    return Disk(short, 2**22 / max(long - short, long / 2))
