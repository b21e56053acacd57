"""Finding a table's outcome and features from rows that are guarded.

This serves `disclosure` and `privacy.schema: from-data`. No count or sketch of a column is pooled.
Each file is judged where it lies and sends only its verdict, and each client names only the
classes and categories that are common in its own rows. Neither depends on the rank count.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.features.columns import Feature
from aclmpi.data.features.vocabulary import name_frequent
from aclmpi.data.names import column_key
from aclmpi.data.table.categories import CategoryColumn, Spelling
from aclmpi.data.table.client_rows import ClientRows, SplitRows
from aclmpi.data.table.column_kinds import (
    FEW_VALUES,
    MAX_CATEGORIES,
    ColumnKind,
    estimate_distinct_values,
    infer_kind,
)
from aclmpi.data.table.date_features import fit_date
from aclmpi.data.table.inference import (
    check_not_codes,
    class_outcome,
    look_like_measurements,
    numeric_outcome,
)
from aclmpi.data.table.outcomes import TableOutcome
from aclmpi.data.table.profiling import fit_number, reads_dates
from aclmpi.data.table.protection import NO_POOLING, Protection
from aclmpi.data.table.spellings import count_by_key, merge_yes_and_no, rank_spellings
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.moments import moments_without_sizes
from aclmpi.distributed.world import World
from aclmpi.tasks.registry import configured_task, inferred_task
from aclmpi.tasks.task import Task

FILE_VERDICTS = Label("what kind of values a column holds in each file", Content.SCHEMA)
IS_MEASUREMENT = Label("whether the label is a measurement", Content.SCHEMA)
OFTEN_MISSING = Label("whether a client has several missing values in a column", Content.SCHEMA)
HAS_PERCENT_SIGNS = Label("whether a column is written with percent signs", Content.SCHEMA)

LEFT_OUT_KINDS = (ColumnKind.DATES, ColumnKind.IDENTIFIERS, ColumnKind.FREE_TEXT)


@dataclass(frozen=True)
class FileVerdict:
    """What a column holds, as one file shows it."""

    kind: ColumnKind
    has_many_numbers: bool = False  # too many to be codes for categories


@dataclass(frozen=True)
class GuardedProfiler:
    """The `ColumnProfiler` for guarded rows. Every rank must call each method."""

    own_rows: Sequence[SplitRows]
    world: World
    protection: Protection
    config: DataConfig

    @property
    def _reads_dates(self) -> bool:
        """Whether dates become features. Under privacy, only those that a schema declares do."""
        return reads_dates(self.config) and not self.protection.is_private

    def infer_kind(self, key: str, name: str) -> ColumnKind:
        with self.world.agreement():
            own = [
                _judge_file(held.whole_file(), key=key, name=name, reads_dates=self._reads_dates)
                for held in self.own_rows
            ]
        by_rank = self.world.aggregator.collect(FILE_VERDICTS, own)
        return combine_verdicts([verdict for verdicts in by_rank for verdict in verdicts])

    def fit_number(self, key: str, name: str) -> Feature:
        if not self.protection.is_private:
            return fit_number(self.own_rows, self.world, self.config, key=key, name=name)

        by_client = []
        often_missing = False
        with self.world.agreement():
            for held in self.own_rows:
                column = held.table.numbers(key)
                for rows in held.training_only().rows_by_client():
                    values = column[rows]
                    is_missing = np.isnan(values)
                    by_client.append(values[~is_missing, None])
                    # As with a category, a client tells of it only if it is not rare.
                    often_missing |= bool(is_missing.sum() >= held.table.config.min_count)
        scale = moments_without_sizes(by_client, 1, self.world).scale_of(0)
        has_signs = any(held.table.has_percent_sign(key).any() for held in self.own_rows)
        is_percentage = any(self.world.aggregator.collect(HAS_PERCENT_SIGNS, has_signs))
        return Feature(
            key=key,
            name=name,
            mean=scale.mean,
            std=scale.std,
            flagged=any(self.world.aggregator.collect(OFTEN_MISSING, often_missing)),
            percent=scale.mean if is_percentage else None,
        )

    def fit_date(self, key: str, name: str) -> Feature | None:
        return (
            fit_date(self.own_rows, self.world, key=key, name=name) if self._reads_dates else None
        )

    def count_coded_values(self, key: str, frequent: Counter[Spelling]) -> Counter[Spelling] | None:
        """Only the categories that some client names get a code. No private model takes any."""
        are_many = len(count_by_key(frequent)) > MAX_CATEGORIES
        return frequent if are_many and not self.protection.is_private else None

    def count_categories(self, key: str, *, min_count: int) -> Counter[Spelling]:
        """Return how many clients name each category. Only keys are sent, and no spellings."""
        counts_by_client = []
        for held in self.own_rows:
            column = held.table.categories(key)
            for rows in _once_for_each_subject(held.training_only(), column):
                counts_by_client.append(count_by_key(column.count_spellings(rows)))
        namers = name_frequent(counts_by_client, self.world, min_uses=min_count)
        return Counter({Spelling(word, word): count for word, count in namers.items()})


def _once_for_each_subject(held: ClientRows, column: CategoryColumn) -> Iterator[np.ndarray]:
    """Yield each client's rows, less those in which a subject repeats a value of the column.

    One patient's many visits must not make a name or a diagnosis common.
    """
    values = column.number_categories()
    for rows in held.rows_by_client():
        pairs = np.column_stack([held.subjects_of(rows), values[rows]])
        _, firsts = np.unique(pairs, axis=0, return_index=True)
        yield rows[np.sort(firsts)]


def _judge_file(rows: ClientRows, *, key: str, name: str, reads_dates: bool) -> FileVerdict:
    kind = infer_kind([rows], NO_POOLING, key=key, name=name, reads_dates=reads_dates)
    if kind is not ColumnKind.NUMBERS:
        return FileVerdict(kind)
    has_words = bool(rows.table.scan(key).is_word.any())
    distinct = estimate_distinct_values([rows], key, NO_POOLING, has_words=has_words)
    return FileVerdict(kind, has_many_numbers=distinct > FEW_VALUES)


def combine_verdicts(verdicts: Sequence[FileVerdict]) -> ColumnKind:
    """Return a column's kind, from the verdicts of all files. Their order does not matter.

    It is left out if half of the files with any value say so. A word in one file makes it a column
    of categories, unless another shows that it is a measurement: then that word is an error.
    """
    votes = Counter(verdict.kind for verdict in verdicts)
    del votes[ColumnKind.EMPTY]
    if not votes:
        return ColumnKind.EMPTY
    left_out_votes = sum(votes[kind] for kind in LEFT_OUT_KINDS)
    if 2 * left_out_votes >= votes.total():
        return max(LEFT_OUT_KINDS, key=lambda kind: votes[kind])

    number_votes = votes[ColumnKind.NUMBERS] + votes[ColumnKind.IDENTIFIERS]
    mixed_votes = votes[ColumnKind.NUMBERS_AND_WORDS]
    if 2 * (number_votes + mixed_votes) < votes.total():
        return ColumnKind.CATEGORIES
    if number_votes == votes.total() or any(verdict.has_many_numbers for verdict in verdicts):
        return ColumnKind.NUMBERS
    return ColumnKind.NUMBERS_AND_WORDS


def infer_guarded_outcome(
    own_rows: Sequence[ClientRows], config: DataConfig, world: World, protection: Protection
) -> tuple[TableOutcome, list[str]]:
    """Return what the label column holds, and notes to store. Every rank must call it."""
    task = configured_task(config)
    if task and task.has_event:
        return TableOutcome(task=task), []
    if task and not task.has_classes:
        return _numeric_outcome(task, own_rows, config, world, protection), []

    label = config.label or ""
    columns = [held.table.categories(column_key(label)) for held in own_rows]
    if task is None:
        own_verdict = any(look_like_measurements(set(column.keys), config) for column in columns)
        if any(world.aggregator.collect(IS_MEASUREMENT, own_verdict)):
            check_not_codes({key for column in columns for key in column.keys}, label, world)
            task = inferred_task(from_numbers=True)
            return _numeric_outcome(task, own_rows, config, world, protection), []

    counts_by_client = [
        _count_classes(column, rows)
        for held, column in zip(own_rows, columns, strict=True)
        for rows in _once_for_each_subject(held, column)
    ]
    namers = name_frequent(
        counts_by_client, world, min_uses=config.min_count, word_of=lambda spelling: spelling.key
    )
    namers, notes = merge_yes_and_no(namers, label)
    # Each class keeps one spelling, so that no note quotes the others.
    spellings = {key: [min(texts)] for key, texts in rank_spellings(namers).items()}
    outcome, class_notes = class_outcome(spellings, config)
    threshold = max(config.min_count, world.aggregator.min_count)
    by_subjects = " (a subject counts once)" if config.subject else ""
    advice = (
        f", a class that no client has {threshold} times{by_subjects}, so that none may name it. "
        "Merge it with another or remove its rows; or to predict a number, set data.task to "
        "regression."
    )
    return replace(outcome, unknown_class_advice=advice), notes + class_notes


def _count_classes(column: CategoryColumn, rows: np.ndarray) -> Counter[Spelling]:
    """Return how often each class occurs in one client's rows, under its usual spelling."""
    counts = column.count_spellings(rows)
    texts_by_key = rank_spellings(counts)
    totals = count_by_key(counts)
    return Counter({Spelling(key, texts_by_key[key][0]): total for key, total in totals.items()})


def _numeric_outcome(
    task: type[Task],
    own_rows: Sequence[ClientRows],
    config: DataConfig,
    world: World,
    protection: Protection,
) -> TableOutcome:
    """Return the outcome of a label of numbers. A private run reads percentages as written."""
    if protection.is_private:
        return TableOutcome(task=task)
    return numeric_outcome(task, own_rows, config, world)
