"""Refusing what would not fit in memory, before it is allocated."""

import contextlib
import math
import resource
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from aclmpi.errors import InputError, RunError

MIB = 2**20
GIB = 2**30


def free_bytes() -> int:
    """Return the memory that the host, `ulimit -v` and the job's control groups leave."""
    used = psutil.Process().memory_info()
    rooms = [psutil.virtual_memory().available]
    address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_limit != resource.RLIM_INFINITY:
        rooms.append(address_limit - used.vms)
    rooms += [limit - used.rss for limit in _control_group_limits()]
    return max(0, min(rooms))


def _control_group_limits() -> Iterator[int]:
    """Yield the memory limit of each control group around this process, as Slurm sets them."""
    try:
        memberships = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, _, path = membership.split(":", 2)
        own_group = Path(path.lstrip("/"))
        for group in (own_group, *own_group.parents):
            # Control groups of version 2 and version 1. A group without a limit says "max".
            for file in (f"{group}/memory.max", f"memory/{group}/memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):
                    yield int(Path("/sys/fs/cgroup", file).read_text())


def check_room(needed: float, what: str, fix: str, free: int | None = None) -> None:
    """Refuse `what`, if it needs more bytes than are free. `fix` tells the user what to do."""
    if free is None:
        free = free_bytes()
    if needed > free:
        raise InputError(
            f"{what} would need about {describe_bytes(needed)} of memory, and "
            f"{describe_bytes(free, math.floor)} is free. {fix}."
        )


def describe_bytes(size: float, rounding: Callable[[float], int] = math.ceil) -> str:
    """Return bytes in words. A need is rounded up and the room down, so they never read alike."""
    if size < GIB:
        return f"{rounding(size / MIB):,} MiB"
    return f"{rounding(10 * size / GIB) / 10:,.1f} GiB"


@contextlib.contextmanager
def exhaustion_explained() -> Iterator[None]:
    """Turn a lack of memory that no check foresaw into a RunError that says what to do."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no class for this failure on a CPU, so its words must tell.
        says_so = "allocate memory" in str(error) or "out of memory" in str(error)
        if not (says_so or isinstance(error, MemoryError)):
            raise
        raise RunError(
            "The job ran out of memory. Give it more, or lower train.batch, the model's size or "
            "data.image_size; 'aclmpi plan' estimates what a rank needs."
        ) from None
