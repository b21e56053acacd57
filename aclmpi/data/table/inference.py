"""Finding a table's outcome from its data: classes or numbers, and which classes.

Guarded rows go by the same rules, but send less; see guarded.py.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from aclmpi.config import DataConfig
from aclmpi.data.names import column_key, natural_order
from aclmpi.data.table.categories import Spelling
from aclmpi.data.table.client_rows import ClientRows
from aclmpi.data.table.numbers import scan_numbers
from aclmpi.data.table.outcomes import TableOutcome
from aclmpi.data.table.profiling import mean_percentage
from aclmpi.data.table.spellings import merge_yes_and_no, rank_spellings, spelling_notes
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.tasks.registry import configured_task, inferred_task
from aclmpi.tasks.task import Task

# With many values that occur once each, these are single rows' labels.
LABEL_COUNTS = Label("how often each value of the label occurs", Content.PER_ROW)
HAS_LEADING_ZEROS = Label("whether a label is a number with a leading zero", Content.SCHEMA)

# Up to so many different numbers are classes: if all are whole, and otherwise.
MAX_WHOLE_CLASSES = 20
MAX_FRACTIONAL_CLASSES = 10
# Enough to show that there are too many classes, without sending a whole column.
MAX_VALUES_SENT = 2000

PLAIN_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d{0,14}")
NUMBER_WITH_LEADING_ZERO = re.compile(r"0\d+")


def infer_outcome(
    own_rows: Sequence[ClientRows], config: DataConfig, world: World
) -> tuple[TableOutcome, list[str]]:
    """Return what the label column holds, and notes for the user. Every rank must call it."""
    task = configured_task(config)
    if task and task.has_event:
        return TableOutcome(task=task), []
    if task and not task.has_classes:
        return numeric_outcome(task, own_rows, config, world), []

    label = config.label or ""
    own_counts: Counter[Spelling] = Counter()
    for held in own_rows:
        own_counts.update(held.table.categories(column_key(label)).count_spellings(held.rows))
    own_keys = {spelling.key for spelling in own_counts}

    # A rank that can tell by itself that the label is a measurement keeps its values.
    keeps_values = task is None and look_like_measurements(own_keys, config)
    sent = None if keeps_values else dict(own_counts.most_common(MAX_VALUES_SENT))
    counts_by_rank = world.aggregator.collect(LABEL_COUNTS, sent)
    counts: Counter[Spelling] = Counter()
    for rank_counts in counts_by_rank:
        counts.update(rank_counts or {})
    counts, notes = merge_yes_and_no(counts, label)
    spellings = rank_spellings(counts)

    if task is None and (None in counts_by_rank or look_like_measurements(spellings, config)):
        check_not_codes(own_keys, label, world)
        return numeric_outcome(inferred_task(from_numbers=True), own_rows, config, world), notes
    outcome, class_notes = class_outcome(spellings, config)
    return outcome, notes + class_notes


def look_like_measurements(keys: Collection[str], config: DataConfig) -> bool:
    """Return whether a label's distinct values have too many numbers to be classes."""
    if is_listed_as_categorical(config.label or "", config):
        return False
    most_classes = MAX_WHOLE_CLASSES if _are_whole_numbers(keys) else MAX_FRACTIONAL_CLASSES
    return _count_numbers(keys, config) > most_classes


def is_listed_as_categorical(name: str, config: DataConfig) -> bool:
    return column_key(name) in map(column_key, config.categorical)


def check_not_codes(own_keys: set[str], label: str, world: World) -> None:
    """Raise an InputError if any label is written like a postcode. Every rank must call it."""
    has_code = any(NUMBER_WITH_LEADING_ZERO.fullmatch(key) for key in own_keys)
    if any(world.aggregator.collect(HAS_LEADING_ZEROS, has_code)):
        raise InputError(
            f"The label '{label}' has many numbers with leading zeros, as codes do. "
            "Set data.task to classification or regression."
        )


def class_outcome(
    spellings: dict[str, list[str]], config: DataConfig
) -> tuple[TableOutcome, list[str]]:
    """Return the outcome with these classes, and notes. Whole numbers stay such, and sort so."""
    label = config.label or ""
    task = configured_task(config)
    notes = spelling_notes(label, spellings)
    class_count = len(spellings)
    if task is None and class_count > 2 and _count_numbers(spellings, config) == class_count:
        notes.append(
            f"The {class_count} values of '{label}' are read as classes. To predict a number, "
            "set data.task to regression."
        )

    labels: list[Any]
    if _are_whole_numbers(spellings):
        keys = sorted(spellings, key=int)
        labels = [int(key) for key in keys]
    else:
        keys = sorted(spellings, key=natural_order)
        labels = [spellings[key][0] for key in keys]
    task = task or inferred_task(from_numbers=False)
    return TableOutcome(task=task, class_keys=keys, class_labels=labels), notes


def numeric_outcome(
    task: type[Task], own_rows: Sequence[ClientRows], config: DataConfig, world: World
) -> TableOutcome:
    """Return the outcome of a label that holds numbers. Every rank must call it."""
    outcome = TableOutcome(task=task)
    with world.agreement():
        for held in own_rows:
            outcome.read_targets(held.table)  # for a bad cell, this has the error that helps most
    percent = mean_percentage(own_rows, column_key(config.label or ""), world)
    return replace(outcome, percent=percent)


def _are_whole_numbers(keys: Collection[str]) -> bool:
    return all(PLAIN_WHOLE_NUMBER.fullmatch(key) for key in keys)


def _count_numbers(keys: Collection[str], config: DataConfig) -> int:
    scan = scan_numbers(pa.array(list(keys), pa.large_string()), config)
    return int(scan.is_number.sum())
