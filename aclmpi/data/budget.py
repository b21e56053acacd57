"""`data.memory`: how much of a rank's examples stays in memory, and how much goes to a spool."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from functools import cached_property

from aclmpi.config import DataConfig
from aclmpi.data.spool import Inputs, Spool, SpooledInputs
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.memory import check_room, describe_bytes, free_bytes

# Examples in memory are copied as they are sorted into clients and joined, so they may take only
# this share of the budget. So may those that are read ahead of their round.
HELD_SHARE = 1 / 3
# A client's images or items are read in pieces of this share of the budget.
PIECE_SHARE = 1 / 16

ON_HOST = Label("that a rank runs on this host", Content.PUBLIC)
IS_SPOOLED = Label("whether a rank's examples are too large for its memory", Content.SIZES)


class MemoryBudget:
    """Takes a rank's inputs as a source reads them. Once their share is full, it spools them."""

    def __init__(self, size: float = math.inf, *, is_configured: bool = False) -> None:
        """Without a `size`, in bytes, it spools nothing."""
        self.size = size
        self._is_configured = is_configured
        self._bytes_taken = 0

    @property
    def is_limited(self) -> bool:
        return math.isfinite(self.size)

    @property
    def held_bytes(self) -> float:
        """The most that a rank holds of its examples while it trains."""
        return HELD_SHARE * self.size

    def hold(self, x: Inputs) -> Inputs:
        """Return the inputs as they are if there is room for them, and else in the spool."""
        if isinstance(x, SpooledInputs) or x.dtype == object:  # texts, which are yet to be encoded
            return x
        self._bytes_taken += x.nbytes
        return x if self._bytes_taken <= self.held_bytes else self._spool.append(x)

    def pieces(self, count: int, example_bytes: int) -> Iterator[slice]:
        """Yield the rows to read at a time, of a client with so many. There is always one piece."""
        length = max(1, int(min(count, PIECE_SHARE * self.size / max(example_bytes, 1))))
        for start in range(0, max(count, 1), length):
            yield slice(start, start + length)

    def check_fits_at_once(self, size: int, what: str) -> None:
        """Refuse `what`, which can only be read whole, if it is too large for `data.memory`."""
        if self._is_configured and size > self.held_bytes:
            raise InputError(
                f"{what} holds {describe_bytes(size)}, and is read at once, which takes a "
                f"data.memory of {describe_bytes(size / HELD_SHARE)}. Raise it to that."
            )

    def check_room(self, size: int, what: str, fix: str) -> None:
        """Refuse inputs of this size, unless they fit in memory or else in a spool."""
        if not self.is_limited:
            check_room(size / HELD_SHARE, what, fix)
        elif self._bytes_taken + size > self.held_bytes:
            folder = tempfile.gettempdir()
            free = shutil.disk_usage(folder).free
            if size > free:
                raise InputError(
                    f"{what} take {describe_bytes(size)}, which is more than memory has room for, "
                    f"and {folder} has {describe_bytes(free, math.floor)} free. {fix}; or set "
                    "TMPDIR to a folder on a larger disk."
                )

    @cached_property
    def _spool(self) -> Spool:
        return Spool()


def choose_budget(config: DataConfig, world: World) -> MemoryBudget:
    """Return the budget of `data.memory`, or else this rank's part of its host's free memory.

    A source that does not take that key holds all of its examples. Every rank must call it.
    """
    if "memory" not in config.about_source.keys:
        return MemoryBudget()
    if config.memory:
        return MemoryBudget(config.memory, is_configured=True)
    free = free_bytes()
    ranks_on_host = len(world.aggregator.collect_on_host(ON_HOST, None))
    return MemoryBudget(free / ranks_on_host)
