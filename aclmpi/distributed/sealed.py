"""The ranks, as the code that reads guarded data sees them: it can send nothing by accident."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from aclmpi.distributed.aggregator import Leak
from aclmpi.distributed.world import World
from aclmpi.errors import LocalError, RunError


class SealedWorld(World):
    """A world whose only exit is its aggregator. It has no communicator, so its verbs fail."""

    def __init__(self, world: World) -> None:
        self._open_world = world
        self.rank = world.rank
        self.size = world.size
        self.is_root = world.is_root
        self.aggregator = world.aggregator

    @contextmanager
    def agreement(self) -> Iterator[None]:
        """As a world's, but only the rank that meets an error learns what it says."""
        with self._open_world.agreement():
            try:
                yield
            except RunError as error:
                raise LocalError(str(error.withheld()), rank=self.rank) from None

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise Leak("While guarded data is read, values may leave only through world.aggregator.")

    # On a single rank these would need no communicator, and a mistake would go unseen.
    broadcast = allgather = gather = exchange = sum = max = start_max = _refuse
    gather_rows = allgather_rows = on_root = on_this_host = split = first = _refuse
