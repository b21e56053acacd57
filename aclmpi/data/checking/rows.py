"""A rank's rows as the check reads them: column by column, in the user's own units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

# The codes of a category that is missing, and of one that is too rare to be named.
MISSING = -1
UNNAMED = -2


@dataclass(frozen=True, kw_only=True)
class Runs:
    """The distinct values of each client, in order of slot and then of value."""

    slots: np.ndarray
    values: np.ndarray
    counts: np.ndarray

    def select(self, mask: np.ndarray) -> "Runs":
        """Return the runs that a mask marks."""
        return Runs(slots=self.slots[mask], values=self.values[mask], counts=self.counts[mask])


def count_runs(slots: np.ndarray, values: np.ndarray) -> Runs:
    """Return how often each client has each of the `values`, none of which may be NaN."""
    distinct, places = np.unique(values, return_inverse=True)
    width = max(len(distinct), 1)
    pairs, counts = np.unique(slots * width + places, return_counts=True)
    return Runs(slots=pairs // width, values=distinct[pairs % width], counts=counts)


@dataclass(frozen=True, kw_only=True)
class Column:
    """One column of a rank's rows: numbers, or else the places of categories among `keys`."""

    name: str
    values: np.ndarray  # float64 with NaN for missing; or int64 with MISSING and UNNAMED
    keys: Sequence[str] | None = None  # the same on every rank

    @cached_property
    def is_missing(self) -> np.ndarray:
        """Whether each row lacks a value."""
        return np.isnan(self.values) if self.keys is None else self.values == MISSING


@dataclass(frozen=True, kw_only=True)
class CheckedRows:
    """The training and test rows of a rank's clients. Each client's keep their own order."""

    slots: np.ndarray  # each row's client, by its place among this rank's
    outcome: list[Column]  # the label; for a time to an event, the time and then the event
    features: list[Column]
    # Hashes of what else tells one row from another: a text, an image, an identifier or a date.
    contents: list[np.ndarray] = field(default_factory=list)
    identifiers: list[np.ndarray] = field(default_factory=list)
    has_settings: bool = False  # whether it is a table, to which `data.missing` applies
    notes: Sequence[str] = ()  # on what these leave out


# Makes the rows when they are needed, since they take about as much memory as the examples.
ReadRows = Callable[[], CheckedRows]


def outcome_columns(
    targets: np.ndarray, classes: Sequence[object] | None, *, label: str, event: str
) -> list[Column]:
    """Return targets as one column of `classes` or of numbers, or as two of times and events."""
    if classes:
        keys = [str(name) for name in classes]
        return [Column(name=label, values=targets.astype(np.int64), keys=keys)]
    if targets.ndim == 1:
        return [Column(name=label, values=targets.astype(np.float64))]
    times, events = targets.T
    return [
        Column(name=label, values=times.astype(np.float64)),
        Column(name=event, values=events.astype(np.int64), keys=["0", "1"]),
    ]
