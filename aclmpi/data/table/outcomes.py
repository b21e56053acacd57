"""A table's target: whether it is a class, a number or a time to an event, and its values."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from aclmpi.config import DataConfig
from aclmpi.data.names import column_key, natural_order
from aclmpi.data.table.cells import answers_merged, digits, usual_spellings, words
from aclmpi.data.table.features import Share, Table
from aclmpi.data.table.profiling import percent_level, spelling_notes
from aclmpi.data.table.sheets import Sheet
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.tasks.registry import configured_task, inferred_task
from aclmpi.tasks.task import Task

# Up to so many different values are classes: of whole numbers, and of others.
MAX_WHOLE, MAX_OTHER = 20, 10
# Enough to show that there are too many classes, without sending a whole column.
MAX_SENT = 2000
NO_EVENT = ("0", "no", "n", "false", "f", "censored", "alive", "living")
EVENT = ("1", "yes", "y", "true", "t", "event", "dead", "died", "deceased")


class Outcome(NamedTuple):
    task: type[Task]
    keys: list[str]  # of the classes
    labels: list[Any]  # the classes as the user writes them
    percent: float | None = None  # as a feature's
    size: float = np.inf

    def of(self, table: Table) -> np.ndarray:
        """Each row's class number (−1 for an unknown one), value, or time and event."""
        sheet, key = table.sheet, column_key(table.config.label or "")
        if self.task.has_classes:
            return table.words(key).numbered(self.keys)
        if (wrong := table.digits(key).other | table.digits(key).missing).any():
            raise sheet.fault(
                key,
                wrong.argmax(),
                ", where a number is to be predicted. Correct "
                "it or list it in data.missing; or for classes, set data.task to classification.",
            )
        values = table.measures(key, self.percent, self.size)
        if self.task.has_event:
            values = np.column_stack([values, _events(sheet, table.config)])
        first_fault = self.task.first_fault(values)
        if first_fault:
            row, fault = first_fault
            raise sheet.fault(key, row, f". {fault.rule}")
        return values


def _events(sheet: Sheet, config: DataConfig) -> np.ndarray:
    key = sheet.require(config.event or "", "data.event")
    column = words(sheet.columns[key], config.model_copy(update={"match_case": False}))
    places = column.numbered([*NO_EVENT, *EVENT])
    if (places < 0).any():
        raise sheet.fault(
            key,
            places.argmin(),
            ". Write 1 or yes where the event happened, and 0 or no where follow-up ended first.",
        )
    return places >= len(NO_EVENT)


def labelled_rows(sheet: Sheet, config: DataConfig, task: type[Task] | None) -> Sheet:
    """The sheet without the rows that have no target, and a note of them. With no `task`, the
    sheet's own targets decide whether they are numbers."""
    key = sheet.require(config.label or "", "data.label")
    column = words(sheet.columns[key], config)
    unlabelled = column.numbered([""]) == 0
    if task is None:
        task = _inferred(sorted(set(column.keys) - {""}), config)
    if not task.has_classes:
        unlabelled |= digits(sheet.columns[key], config).missing
    if config.event and not unlabelled.all():
        key = sheet.require(config.event, "data.event")
        unlabelled |= words(sheet.columns[key], config).numbered([""]) == 0
    if unlabelled.all():
        raise InputError(f"{sheet.path}: column '{sheet.names[key]}' is empty. Fill in the labels.")
    if unlabelled.any():
        lines = listing(sheet.lines[unlabelled])
        sheet.notes.append(f"{sheet.path.name}: left out for want of a label: line {lines}.")
    return sheet.rows(~unlabelled)


def find_outcome(
    shares: list[Share], config: DataConfig, world: World, notes: list[str]
) -> Outcome:
    """Collective."""
    task = configured_task(config)
    if task and task.has_event:
        return Outcome(task, [], [])
    if task and not task.has_classes:
        return _numeric(task, shares, config, world.public)
    own: Counter[tuple[str, str]] = Counter()
    for table, rows, _ in shares:
        own.update(table.words(column_key(config.label or "")).tally(rows))
    # A rank that sees a continuous target by itself keeps the values.
    continuous = task is None and not _inferred([k for k, _ in own], config).has_classes
    sent = Counter(sorted(own)[:MAX_SENT] if world.sealed else dict(own.most_common(MAX_SENT)))
    world = world.public  # under privacy, the schema is to come from the data
    found = world.allgather(None if continuous else sent)
    spellings = usual_spellings(
        answers_merged(sum(filter(None, found), Counter()), config.label or "", notes)
    )
    if task is None and (None in found or not _inferred([*spellings], config).has_classes):
        if any(world.allgather(any(re.fullmatch(r"0\d+", key) for key, _ in own))):
            raise InputError(
                f"The label '{config.label}' has many numbers with leading zeros, as codes do. "
                "Set data.task to classification or regression."
            )
        return _numeric(inferred_task(from_numbers=True), shares, config, world)
    notes += spelling_notes(config.label or "", spellings)
    whole = _whole(list(spellings))
    keys = sorted(spellings, key=int) if whole else sorted(spellings, key=natural_order)
    if task is None and len(keys) > 2 and _numbers_among(keys, config) == len(keys):
        notes.append(
            f"The {len(keys)} values of '{config.label}' are read as classes. To predict a number, "
            "set data.task to regression."
        )
    task = task or inferred_task(from_numbers=False)
    return Outcome(task, keys, [int(k) if whole else spellings[k][0] for k in keys])


def _numeric(task: type[Task], shares: list[Share], config: DataConfig, world: World) -> Outcome:
    plain = Outcome(task, [], [])
    with world.agreement():
        for table, *_ in shares:
            plain.of(table)  # which names a cell that is no number
    tables = [(table, rows) for table, rows, _ in shares]
    return plain._replace(percent=percent_level(tables, column_key(config.label or ""), world))


def _inferred(keys: list[str], config: DataConfig) -> type[Task]:
    if column_key(config.label or "") in map(column_key, config.categorical):
        return inferred_task(from_numbers=False)
    keys = sorted(set(keys))
    many = _numbers_among(keys, config) > (MAX_WHOLE if _whole(keys) else MAX_OTHER)
    return inferred_task(from_numbers=many)


def _whole(keys: list[str]) -> bool:
    return all(re.fullmatch(r"0|-?[1-9]\d{0,14}", key) for key in keys)


def _numbers_among(keys: list[str], config: DataConfig) -> int:
    column = digits(pa.array(keys, pa.large_string()), config)
    return int((column.point | column.comma).sum())
