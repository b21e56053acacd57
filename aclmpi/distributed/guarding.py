"""The kinds of Aggregator that guard the clients' rows, and their log of what was let out."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from aclmpi.config import Config
from aclmpi.distributed.aggregator import Aggregator, Content, Label
from aclmpi.distributed.small_counts import round_small_counts
from aclmpi.distributed.world import World

T = TypeVar("T")


@dataclasses.dataclass
class Tally:
    """How often one kind of value left a rank, and the most numbers or words in one message."""

    times: int = 0
    numbers: int = 0


class GuardingAggregator(Aggregator):
    """Lets out only the `permitted` contents, rounds small counts, and logs every release."""

    def __init__(
        self,
        world: World,
        permitted: Collection[Content],
        *,
        min_count: int = 1,
        log: dict[Label, Tally] | None = None,
    ) -> None:
        super().__init__(world)
        self.min_count = min_count
        self.permitted = frozenset(permitted)
        self.log = {} if log is None else log

    def for_world(self, world: World) -> Aggregator:
        return GuardingAggregator(world, self.permitted, min_count=self.min_count, log=self.log)

    def permits(self, label: Label) -> bool:
        return label.content in self.permitted

    def release(self, label: Label, value: T) -> T:
        value = super().release(label, value)
        tally = self.log.setdefault(label, Tally())
        tally.times += 1
        tally.numbers = max(tally.numbers, _count_numbers(value))
        return value

    def by_client(self, label: Label, rows: np.ndarray, owners: np.ndarray) -> np.ndarray:
        return super().by_client(label, self._without_small_counts(label, rows), owners)

    def by_client_on_root(
        self, label: Label, rows: np.ndarray, owners: np.ndarray
    ) -> np.ndarray | None:
        return super().by_client_on_root(label, self._without_small_counts(label, rows), owners)

    def take_log(self) -> list[dict[str, Any]]:
        """Return, on rank 0, every kind of value that has left any rank, and clear the log.

        `times` is that of the rank that sent it most often, and `numbers` the most in one message.
        Every rank must call it.
        """
        merged: dict[Label, Tally] = {}
        for log in self._world.gather(self.log):
            for label, tally in log.items():
                most = merged.setdefault(label, Tally())
                most.times = max(most.times, tally.times)
                most.numbers = max(most.numbers, tally.numbers)
        self.log.clear()
        return [
            {"value": label.name, "content": label.content.value, **dataclasses.asdict(tally)}
            for label, tally in merged.items()
        ]

    def _without_small_counts(self, label: Label, rows: np.ndarray) -> np.ndarray:
        if label.content is Content.COUNTS:
            return round_small_counts(rows, self.min_count)
        return rows


def aggregator_for(config: Config, world: World) -> Aggregator:
    """Return the kind of aggregator that the config's promise to the clients calls for."""
    if config.disclosure:
        permitted = set(Content) - {Content.PER_ROW}
        return GuardingAggregator(world, permitted, min_count=config.disclosure.min_count)
    if config.privacy:
        # A private run's models are made from noisy values alone.
        permitted = {Content.PUBLIC, Content.NOISY, Content.MODEL}
        if config.trust == "ranks":
            permitted.add(Content.PARTLY_NOISY)
        if config.privacy.known == "from-data":
            permitted.add(Content.SCHEMA)
        return GuardingAggregator(world, permitted)
    return Aggregator(world)


@contextmanager
def guarding_clients(config: Config, world: World) -> Iterator[None]:
    """Give the world the config's kind of aggregator, for the length of the block."""
    before = world.aggregator
    world.aggregator = aggregator_for(config, world)
    try:
        yield
    finally:
        world.aggregator = before


def _count_numbers(value: Any) -> int:
    """Return how many numbers or words a message holds."""
    if value is None:
        return 0
    if hasattr(value, "shape"):  # an array or a tensor
        return int(np.prod(value.shape))
    if dataclasses.is_dataclass(value):
        return _count_numbers(vars(value))
    if isinstance(value, Mapping):
        return sum(_count_numbers(entry) for entry in value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return sum(_count_numbers(entry) for entry in value)
    return 1
