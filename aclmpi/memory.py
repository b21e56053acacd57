"""Refusing what would not fit in memory, before it is allocated."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from aclmpi.errors import InputError, RunError


def free_bytes() -> int:
    """What the host, `ulimit -v` and the job's control groups leave to this process."""
    used, rooms = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        rooms.append(limit - used.vms)
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            for group in (own, *own.parents):
                for file in (f"{group}/memory.max", f"memory/{group}/memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        rooms.append(int(Path("/sys/fs/cgroup", file).read_text()) - used.rss)
    return max(0, min(rooms))


def check_room(needed: float, what: str, fix: str, free: int | None = None) -> None:
    if needed > (free := free_bytes() if free is None else free):
        raise InputError(
            f"{what} would need about {needed / 2**30:,.1f} GiB of memory, and "
            f"{free / 2**30:,.1f} GiB is free. {fix}."
        )


@contextlib.contextmanager
def exhaustion_explained() -> Iterator[None]:
    """For what no check foresaw. PyTorch has no class for this failure on a CPU."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        worded = "allocate memory" in str(error) or "out of memory" in str(error)
        if not (worded or isinstance(error, MemoryError)):
            raise
        raise RunError(
            "The job ran out of memory. Give it more, or lower train.batch, the model's size or "
            "data.image_size; 'aclmpi plan' estimates what a rank needs."
        ) from None
