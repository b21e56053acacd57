"""Which of a table's rows are examples: not a row of totals, and not one without a target."""

from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from aclmpi.config import DataConfig
from aclmpi.data.names import column_key, value_key
from aclmpi.data.schema import Schema
from aclmpi.data.table.categories import (
    MISSING_KEY,
    CategoryColumn,
    read_categories,
)
from aclmpi.data.table.cells import MISSING, is_among, matches
from aclmpi.data.table.columns import ParsedTable
from aclmpi.data.table.descriptions import drop_description_rows
from aclmpi.data.table.events import check_untimed_rows
from aclmpi.data.table.files import read_sheet
from aclmpi.data.table.inference import is_listed_as_categorical, look_like_measurements
from aclmpi.data.table.sheets import Sheet, TotalsCell
from aclmpi.errors import InputError, listing
from aclmpi.tasks.registry import configured_task
from aclmpi.tasks.task import Task

# Has a match in whatever could stand for a missing value.
NOT_ONLY_DIGITS = r"^\D*$|[^\d.,eE+-]"


def read_examples(
    path: Path, config: DataConfig, *, row_by_row: bool = False, schema: Schema | None = None
) -> ParsedTable:
    """Return the examples in a file to train on, without the columns of `data.ignore`.

    With `row_by_row`, no row can change how another is read, nor can its place in the file.
    """
    expected = list(config.roles)
    if config.text:
        expected.append(config.text)
    ignored = set(map(column_key, config.ignore)) - set(map(column_key, expected))
    sheet = read_sheet(
        path,
        config,
        expected=expected,
        is_wanted=lambda key: key not in ignored,
        row_by_row=row_by_row,
    )

    if row_by_row:
        sheet = _drop_all_totals_rows(sheet, config, schema)
    else:
        sheet = drop_description_rows(sheet, config, trusts_words=True)
        if ends_in_totals(sheet, config):
            sheet = sheet.drop_totals_row()
    sheet = drop_unlabelled_rows(sheet, config, configured_task(config), row_by_row=row_by_row)
    if config.text:
        sheet.require_column(config.text, "data.text")
    return ParsedTable(sheet, config, row_by_row=row_by_row)


def _drop_all_totals_rows(sheet: Sheet, config: DataConfig, schema: Schema | None) -> Sheet:
    """Return the sheet without the rows that begin with "Total" or the like, and add a note."""
    lines = [cell.line for cell in sheet.totals_cells if not _is_a_value(cell, config, schema)]
    if lines:
        sheet.notes.append(
            f"{sheet.path.name}: skipped as rows of totals: line {listing(sorted(lines))}. If they "
            "are examples, list their first word in privacy.schema or data.expect, or its "
            "column in data.categorical."
        )
    return sheet.select_rows(~np.isin(sheet.lines, lines))


def _is_a_value(cell: TotalsCell, config: DataConfig, schema: Schema | None) -> bool:
    """Return whether the config says that a word such as "total" belongs in its column."""
    if cell.column == column_key(config.client or ""):
        known_values = config.expect
    elif config.text and cell.column == column_key(config.text):
        return True
    elif schema and cell.column in schema:
        known_values = schema.values(cell.column)
    else:
        return is_listed_as_categorical(cell.column, config)
    return value_key(cell.text) in map(value_key, known_values)


def ends_in_totals(sheet: Sheet, config: DataConfig) -> bool:
    """Return whether the last row holds totals.

    A row that names the client of an earlier row is an example, whatever word it begins with.
    """
    if sheet.totals_column is None:
        return False
    clients = sheet.columns.get(column_key(config.client or ""))
    if clients is None or not clients[-1].as_py():
        return True
    first_row_of_client = clients.index(clients[-1]).as_py()
    return first_row_of_client == sheet.row_count - 1


def drop_unlabelled_rows(
    sheet: Sheet, config: DataConfig, task: type[Task] | None, *, row_by_row: bool = False
) -> Sheet:
    """Return the sheet without the rows that lack a target, and add a note of their lines.

    With no `task`, the sheet's own labels decide whether they are numbers.
    """
    table = ParsedTable(sheet, config, row_by_row=row_by_row)
    key = sheet.require_column(config.label or "", "data.label")
    unlabelled = _find_missing_labels(table, key, task)
    _check_some_labelled(sheet, key, unlabelled)
    if config.event:
        event_key = sheet.require_column(config.event, "data.event")
        has_status = ~table.categories(event_key).is_missing()
        if (unlabelled & has_status).any():
            with_status = ParsedTable(sheet.select_rows(has_status), config, row_by_row=row_by_row)
            check_untimed_rows(with_status, unlabelled[has_status])
        unlabelled |= ~has_status
        _check_some_labelled(sheet, event_key, unlabelled)

    if unlabelled.any():
        lines = listing(sheet.lines[unlabelled])
        sheet.notes.append(f"{sheet.path.name}: left out for want of a label: line {lines}.")
    return sheet.select_rows(~unlabelled)


def _find_missing_labels(table: ParsedTable, key: str, task: type[Task] | None) -> np.ndarray:
    """Return whether each row's label is missing. "None" or "-" may be a class, but no number."""
    if not table.config.missing:
        # Measurements are slow to read as categories, since nearly all of them differ.
        is_blank = is_among(pc.utf8_lower(table.sheet.columns[key]), list(MISSING))
        if not matches(table.sheet.columns[key].filter(~is_blank), NOT_ONLY_DIGITS).any():
            return is_blank
    labels = table.categories(key)
    if task is None:
        are_numbers = look_like_measurements(set(labels.keys) - {MISSING_KEY}, table.config)
    else:
        are_numbers = not task.has_classes
    if are_numbers:
        return labels.is_missing() | table.scan(key).missing
    return labels.is_missing()


def _check_some_labelled(sheet: Sheet, key: str, unlabelled: np.ndarray) -> None:
    if sheet.row_count > 0 and unlabelled.all():
        raise InputError(f"{sheet.path}: column '{sheet.names[key]}' is empty. Fill in the labels.")


def read_client_column(sheet: Sheet, config: DataConfig) -> CategoryColumn:
    """Return the column that `data.client` names. Raises an InputError if a row has no client."""
    key = sheet.require_column(config.client or "", "data.client")
    # Only an empty cell is missing here: NA may well be a region.
    clients = read_categories(sheet.columns[key], match_case=config.match_case, missing={""})
    nameless = clients.is_missing()
    if nameless.any():
        raise sheet.cell_error(key, nameless.argmax(), ". Name a client in every row.")
    return clients
