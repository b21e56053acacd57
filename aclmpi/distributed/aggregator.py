"""The one exit by which a value that is computed from a client's rows leaves its rank.

Each such value leaves under a `Label`, which the sending module declares once:

    CLASS_COUNTS = Label("examples of each class", Content.COUNTS)
    counts = world.aggregator.sum(CLASS_COUNTS, own_counts)

`World`'s own verbs are for the program's housekeeping: timings, schedules and votes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from aclmpi.distributed.world import World

T = TypeVar("T")


class Content(Enum):
    """What a value says about the rows that it was computed from."""

    PUBLIC = "public"  # nothing: names of clients, files and columns, or an example's shape
    SIZES = "sizes"  # how many examples or subjects a client has
    SCHEMA = "schema"  # which classes, categories or words occur, and the columns' scales
    COUNTS = "counts"  # how many rows fall in each class, category or bin
    STATISTIC = "statistic"  # a sum, a mean, an extreme or a checksum over many rows
    MODEL = "model"  # gradients, updates and trained weights
    PER_ROW = "per row"  # a value for each row or subject, such as an outcome or a line number
    PARTLY_NOISY = "partly noisy"  # a clipped sum with this rank's part of the noise
    NOISY = "noisy"  # a value that the privacy vault has clipped, recorded and noised


@dataclass(frozen=True)
class Label:
    """Names one kind of value that leaves a rank, in words that a user could read."""

    name: str
    content: Content


class Leak(AssertionError):
    """A mistake of this program's, which is stopped before anything is sent."""


class Aggregator:
    """Combines labelled values over the ranks of a world. This kind lets every value out.

    A kind that guards the clients overrides `permits` or `release`, through which every verb
    passes its value. The verbs are collective: all ranks call them, in the same order.
    """

    def __init__(self, world: "World") -> None:
        self._world = world
        # The fewest rows of a client that a count, a category or a summary may stand for.
        self.min_count = 1

    def for_world(self, world: "World") -> "Aggregator":
        """Return an aggregator with the same rules for another world, such as a team's."""
        return Aggregator(world)

    def permits(self, label: Label) -> bool:
        """Return whether values with this label may leave a rank. All ranks agree on it."""
        return True

    def release(self, label: Label, value: T) -> T:
        """Return `value` as it may leave this rank, or raise `Leak`. Sends nothing itself.

        Call it directly on what travels by other means: by mail, or through a `Reducer`.
        """
        if not self.permits(label):
            raise Leak(f"This run may not send {label.name} ({label.content.value}).")
        return value

    def sum(self, label: Label, array: np.ndarray) -> np.ndarray:
        """Replace `array` by its sum over the ranks, and return it."""
        return self._world.sum(self.release(label, array))

    def max(self, label: Label, array: np.ndarray) -> np.ndarray:
        """Replace `array` by its largest entries over the ranks, and return it."""
        return self._world.max(self.release(label, array))

    def collect(self, label: Label, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        return self._world.allgather(self.release(label, value))

    def collect_on_root(self, label: Label, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        return self._world.gather(self.release(label, value))

    def collect_on_host(self, label: Label, value: T) -> list[T]:
        """Return the values of the ranks that share this rank's host."""
        _, values = self._world.on_this_host(self.release(label, value))
        return values

    def by_client(self, label: Label, rows: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Return, on every rank, the array whose row i comes from rank `owners[i]`.

        `rows` has one row for each client that this rank owns, in the clients' order.
        """
        return self._world.allgather_rows(self.release(label, rows), owners)

    def by_client_on_root(
        self, label: Label, rows: np.ndarray, owners: np.ndarray
    ) -> np.ndarray | None:
        """Return what `by_client` does on rank 0, and None on the others."""
        return self._world.gather_rows(self.release(label, rows), owners)

    def exchange(self, label: Label, values: list[T]) -> list[T]:
        """Send `values[r]` to rank r, and return what each rank sent here."""
        return self._world.exchange(self.release(label, values))

    def broadcast(self, label: Label, value: T, *, root: int = 0) -> T:
        """Return, on every rank, the value that rank `root` gave."""
        return self._world.broadcast(self.release(label, value), root)

    def on_root(self, label: Label, work: Callable[[], T]) -> T:
        """Call `work`, which reads clients' rows, on rank 0 alone. All ranks get its result."""
        return self._world.on_root(lambda: self.release(label, work()))
