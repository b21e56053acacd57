"""Warnings of columns that would flatter the scores, which is known as leakage.

Such a column gives the label away, or names a subject that has rows on both sides of the split.
Both show in a *cross table*, which counts the training rows of all ranks by the column's value and
by their class. A number or a time to predict is cut into coarse classes for this.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aclmpi.data.features.columns import Feature
from aclmpi.data.table.client_rows import SplitRows
from aclmpi.data.table.column_kinds import IDENTIFIER_NAME, MIN_ROWS_TO_JUDGE, hash_into_buckets
from aclmpi.data.table.outcomes import TableOutcome
from aclmpi.data.table.protection import Pooling
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World

CLASS_COUNTS = Label("training rows in each class of the target", Content.COUNTS)
# A value that occurs once shows its row's class.
CROSS_TABLE = Label(
    "training rows by class and by a column's hashed or binned value", Content.PER_ROW
)
HAS_FRACTION = Label("whether a column has a number that is not whole", Content.STATISTIC)

# A larger cross table is not worth sending.
MAX_CROSS_TABLE_CELLS = 2**18
# Numbers are counted in so many bins, which together span so many deviations around the mean.
NUMBER_BINS = 256
BINNED_DEVIATIONS = 8

# Of the errors of always answering the most frequent class, the share that is left by a column
# that gives the label away, and by one that names subjects.
MAX_ERRORS_IF_GIVEN_AWAY = 0.03
MAX_ERRORS_IF_SUBJECTS = 0.2
# A column of subjects has at least so many: if it is named like an identifier, and otherwise.
MIN_NAMED_SUBJECTS = 10
MIN_UNNAMED_SUBJECTS = 30
MIN_ROWS_PER_SUBJECT = 1.5
# Hashes that collide look like repeats, so a cross table that is fuller than this shows nothing.
MAX_FILLED_BUCKETS = 0.25


def leak_notes(
    own_rows: Sequence[SplitRows],
    world: World,
    *,
    outcome: TableOutcome,
    columns: dict[str, str],
    features: list[Feature],
    has_subjects: bool,
    pooled: bool,
) -> list[str]:
    """Return a warning for each of the `columns`, which are names by key, that seems to leak.

    Unless `pooled`, no cross table is sent, and the warnings are about this rank's rows alone.
    Every rank must call it.
    """
    tabulator = _Tabulator.for_outcome(own_rows, outcome, world, pooled=pooled)
    class_totals = tabulator.count_classes()
    if class_totals.sum() - class_totals.max() < MIN_ROWS_TO_JUDGE:
        return []

    features_by_key = {feature.key: feature for feature in features}
    notes = []
    for key, name in sorted(columns.items()):
        feature = features_by_key.get(key)
        # A column that repeats and ends in "index" is a measure, such as that of body mass.
        named_like_identifier = bool(IDENTIFIER_NAME.search(name)) and not key.endswith("index")
        if feature is None and not named_like_identifier:
            continue
        tables = tabulator.tabulate(key, feature)

        if tables.as_input is not None and errors_left(tables.as_input) <= MAX_ERRORS_IF_GIVEN_AWAY:
            notes.append(
                f"Warning: column '{name}' alone all but gives the label away. If it is not "
                "known before the label, list it in data.ignore; if it names a patient or a "
                "recording, in data.subject."
            )
        elif has_subjects or tables.by_value is None:
            continue
        elif names_subjects(tables.by_value, named_like_identifier=named_like_identifier):
            notes.append(
                f"Warning: column '{name}' looks like an identifier with several rows each. If so, "
                "set data.subject to it; otherwise the test rows have twins in training, and the "
                "scores are too high."
            )
    return notes


def names_subjects(cross_table: np.ndarray, *, named_like_identifier: bool) -> bool:
    """Return whether a column's values look like subjects with several rows each.

    Unless the column's name says as much, a value's rows must also agree on their class.
    """
    rows_per_value = _filled_rows(cross_table).sum(axis=1)
    value_count = len(rows_per_value)
    if value_count < MIN_NAMED_SUBJECTS or value_count > MAX_FILLED_BUCKETS * len(cross_table):
        return False
    if rows_per_value.mean() < MIN_ROWS_PER_SUBJECT:
        return False
    if named_like_identifier:
        return True
    return (
        value_count >= MIN_UNNAMED_SUBJECTS and errors_left(cross_table) <= MAX_ERRORS_IF_SUBJECTS
    )


def errors_left(cross_table: np.ndarray) -> float:
    """Return the errors of guessing from one column, as a share of those of guessing blind.

    Each row's class is guessed as the most frequent among the other rows with its value, and a tie
    counts as wrong. A row that is alone with its value gets the blind guess: the largest class.
    """
    cross_table = _filled_rows(cross_table)
    class_totals = cross_table.sum(axis=0)
    ranked = np.sort(cross_table, axis=1)
    largest = ranked[:, -1]
    runner_up = ranked[:, -2]
    right_by_others = largest[largest - 1 > runner_up].sum()
    is_alone = cross_table.sum(axis=1) == 1
    right_by_luck = cross_table[is_alone, class_totals.argmax()].sum()

    row_count = class_totals.sum()
    return float((row_count - right_by_others - right_by_luck) / (row_count - class_totals.max()))


def _filled_rows(cross_table: np.ndarray) -> np.ndarray:
    """Return a cross table without its empty buckets, which are usually nearly all."""
    filled_cells = np.flatnonzero(cross_table != 0)
    return cross_table[np.unique(filled_cells // cross_table.shape[1])]


@dataclass(frozen=True, kw_only=True)
class _CrossTables:
    """One column's cross tables, each of shape (buckets or bins, classes)."""

    by_value: np.ndarray | None  # None for a column with fractions, which names no subjects
    as_input: np.ndarray | None  # as a model sees the column; None if it is left out


@dataclass(frozen=True, kw_only=True)
class _Tabulator:
    """Counts training rows by class. With pooling, every rank must call each public method."""

    own_rows: Sequence[SplitRows]
    classes: np.ndarray  # of this rank's training rows, table after table
    class_count: int
    pooling: Pooling

    @classmethod
    def for_outcome(
        cls, own_rows: Sequence[SplitRows], outcome: TableOutcome, world: World, *, pooled: bool
    ) -> "_Tabulator":
        targets = [held.targets for held in own_rows]
        by_table, class_count = outcome.task.coarse_classes(targets, len(outcome.class_keys), world)
        training_classes = [
            classes[held.is_training] for held, classes in zip(own_rows, by_table, strict=True)
        ]
        return cls(
            own_rows=own_rows,
            classes=_join(training_classes),
            class_count=class_count,
            pooling=Pooling(world if pooled else None),
        )

    def count_classes(self) -> np.ndarray:
        own_counts = np.bincount(self.classes, minlength=self.class_count)
        return self.pooling.sum(CLASS_COUNTS, own_counts)

    def tabulate(self, key: str, feature: Feature | None) -> _CrossTables:
        """Return the cross tables of a column, whose `feature` is None if it is left out."""
        if feature is None:
            return _CrossTables(by_value=self._count_by_value(key), as_input=None)
        if feature.is_date:  # the date of an event, say, gives the label away by being there
            return _CrossTables(by_value=None, as_input=self._count_by_bin(feature))
        if not feature.is_number:
            by_category = self._count_by_value(key)
            return _CrossTables(by_value=by_category, as_input=by_category)
        by_value = self._count_by_value(key) if self._is_whole(key) else None
        return _CrossTables(by_value=by_value, as_input=self._count_by_bin(feature))

    def _is_whole(self, key: str) -> bool:
        fractional_parts = (held.table.numbers(key)[held.rows] % 1 for held in self.own_rows)
        has_fraction = any(np.nan_to_num(parts).any() for parts in fractional_parts)
        return not self.pooling.max(HAS_FRACTION, np.array([has_fraction], np.uint8)).any()

    def _count_by_value(self, key: str) -> np.ndarray:
        """Return the cross table with a row for each bucket of the values' hashes."""
        bucket_count = MAX_CROSS_TABLE_CELLS // self.class_count
        buckets = []
        for held in self.own_rows:
            column = held.table.categories(key)
            bucket_of_code = hash_into_buckets(column.keys, bucket_count)
            buckets.append(bucket_of_code[column.codes[held.training_rows]])
        return self._sum_cross_table(_join(buckets), bucket_count)

    def _count_by_bin(self, feature: Feature) -> np.ndarray:
        """Return the cross table with a row for each bin of a number, and one more for missing."""
        bins = []
        for held in self.own_rows:
            if feature.is_date:
                values = held.table.days(feature.key, feature.date_order)[held.training_rows]
            else:
                values = held.table.numbers(feature.key)[held.training_rows]
            standardised = (values - feature.mean) / feature.std
            places = (standardised / BINNED_DEVIATIONS + 0.5) * NUMBER_BINS
            places = np.nan_to_num(places.clip(0, NUMBER_BINS - 1), nan=NUMBER_BINS)
            bins.append(places.astype(np.int64))
        return self._sum_cross_table(_join(bins), NUMBER_BINS + 1)

    def _sum_cross_table(self, values: np.ndarray, value_count: int) -> np.ndarray:
        cells = values * self.class_count + self.classes
        own_counts = np.bincount(cells, minlength=value_count * self.class_count)
        counts = self.pooling.sum(CROSS_TABLE, own_counts)
        return counts.reshape(value_count, self.class_count)


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    """Return arrays of whole numbers as one, also on a rank that has no rows."""
    return np.concatenate([np.zeros(0, np.int64), *arrays])
