"""The ranks, as the code that reads private data sees them: it can send nothing by accident."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aclmpi.distributed.aggregator import Content, Leak, RestrictedAggregator
from aclmpi.distributed.world import World
from aclmpi.errors import CellError, InputError

PUBLIC_BY_ASSUMPTION = (Content.PUBLIC, Content.SIZES, Content.SCHEMA)


class SealedWorld(World):
    """Every collective fails. What is public by assumption goes through `public`, by name."""

    sealed = True

    def __init__(self, world: World) -> None:
        self._open = world
        self.rank, self.size, self.is_root = world.rank, world.size, world.is_root
        self.aggregator = RestrictedAggregator(world, PUBLIC_BY_ASSUMPTION)

    @property
    def public(self) -> World:
        return self._open

    @contextmanager
    def agreement(self) -> Iterator[None]:
        with self._open.agreement():
            try:
                yield
            except CellError as error:
                raise InputError(str(error.withheld())) from None


def _refuse(*_: Any, **__: Any) -> None:
    raise Leak("Under privacy, loading may send only what is public: use world.public for that.")


for _name, _verb in vars(World).items():
    if callable(_verb) and _name not in vars(SealedWorld):
        setattr(SealedWorld, _name, _refuse)
