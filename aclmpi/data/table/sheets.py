"""Any table as named columns of text, with each row's line number; and rows as such a table."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aclmpi.data.names import column_key, tidy
from aclmpi.errors import CellError, InputError, listing, suggest

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_COLUMNS = 5000
MAX_CELLS = 200_000_000
HEADER_WITHIN = 50
TOTALS = ("total", "totals", "grand total", "sum", "mean", "average", "summe", "gesamt")

Row = tuple[int, list[str]]


class Request(NamedTuple):
    """What a reader is to look for. Columns go by `column_key`."""

    expected: set[str]  # the header is the row that has most of these
    wanted: Callable[[str], bool]  # the other columns are not examined
    header: bool = True
    worksheet: str | None = None

    def matches(self, cells: list[str]) -> int:
        return len(self.expected.intersection(map(column_key, cells[: MAX_COLUMNS + 1])))


@dataclass(frozen=True)
class Sheet:
    """`names` has every column's spelling, and `columns` the wanted ones' cells, trimmed."""

    path: Path
    names: dict[str, str]
    columns: dict[str, pa.Array]
    lines: np.ndarray
    separator: str | None = None  # None where numbers were stored as numbers
    notes: list[str] = field(default_factory=list)
    totals: str | None = None  # the column in which the last row says "Total" or the like

    def rows(self, keep: np.ndarray) -> "Sheet":
        if keep.all():
            return self
        mask = pa.array(keep)
        columns = {key: column.filter(mask) for key, column in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[keep])

    def without_totals(self) -> "Sheet":
        self.notes.append(f"{self.path.name}: line {self.lines[-1]} is skipped as a row of totals.")
        return self.rows(self.lines != self.lines[-1]).filled()

    def filled(self) -> "Sheet":
        if len(self.lines) == 0:
            raise InputError(f"{self.path} has no rows of data. Export it again.")
        return self

    def fault(self, key: str, row: int | np.integer, problem: str) -> CellError:
        """Says where a cell is and what it holds, and goes on with `problem`."""
        quote = f"'{self.columns[key][int(row)].as_py()[:60]}'"
        where = f"{self.path}, line {self.lines[row]}: column '{self.names[key]}'"
        return CellError(f"{where} has {quote}{problem}", quote)

    def require(self, name: str, setting: str) -> str:
        if (key := column_key(name)) not in self.names:
            hint = suggest(name, self.names.values())
            raise InputError(f"{self.path} has no column '{name}' ({setting}). {hint}")
        return key


def within(path: Path, count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(
            f"{path} has over {most:,} {what}, the limit for one table. Use a sample of it, or "
            "a folder with a file for each client."
        )


def count_filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def header_place(head: list[Row], request: Request) -> int:
    fits = [(request.matches(cells), count_filled(cells)) for _, cells in head]
    # With no name to go by, the first row about as full as the fullest.
    fullest = max(count for _, count in fits)
    wide = [i for i, (_, count) in enumerate(fits) if 2 * count > fullest]
    return max(wide, key=lambda i: fits[i] if fits[i][0] else (0, 0), default=0)


def assembled(path: Path, rows: Iterable[Row], request: Request, separator: str | None) -> Sheet:
    filled = (row for row in rows if any(map(str.strip, row[1])))
    head, notes = list(itertools.islice(filled, HEADER_WITHIN)), []
    if not head:
        raise InputError(f"{path} is empty. Export it again.")
    names = [str(n + 1) for n in range(len(head[0][1]))]
    if request.header:
        if at := header_place(head, request):
            notes.append(
                f"{path.name}: the header is line {head[at][0]}; what is above is skipped."
            )
        names, head = head[at][1], head[at + 1 :]
    within(path, len(names), MAX_COLUMNS, "columns")

    width, lines, remarks = len(names), [], []
    named = max((i + 1 for i, name in enumerate(names) if name.strip()), default=0)
    parts: list[list[pa.Array]] = [[] for _ in names]
    body = itertools.chain(head, filled)
    while block := list(itertools.islice(body, max(1, 2**15 // width))):
        kept = []
        for line, cells in block:
            if len(cells) != width:
                if count_filled(cells) == 1 and len(cells) < named and width > 2:
                    remarks.append(line)
                    continue
                if len(cells) < named or count_filled(cells[width:]):
                    raise InputError(
                        f"{path}, line {line}: {len(cells)} fields where the header has {width}. "
                        f"Complete the line, or quote the values that contain {separator!r}."
                    )
                cells = (cells + [""] * width)[:width]
            if cells == names and request.header:
                continue
            kept.append(cells)
            lines.append(line)
        for part, values in zip(parts, zip(*kept, strict=True), strict=False):
            part.append(pa.array(values, pa.large_string()))
        within(path, len(lines) * width, MAX_CELLS, "cells")
    if remarks:
        notes.append(
            f"{path.name}: skipped as remarks, with a single field: line {listing(remarks)}."
        )
    columns = [pa.chunked_array(parts.pop(0), pa.large_string()).combine_chunks() for _ in names]
    return sheet_of(
        Sheet(path, {}, {}, np.array(lines, np.int64), separator, notes), names, columns, request
    )


def sheet_of(
    sheet: Sheet, names: list[str], columns: list[pa.Array | None], request: Request
) -> Sheet:
    """The empty `sheet` with these columns, which leave their list. None is one left unread."""
    path, totals, begun = sheet.filled().path, None, False
    for number, name in enumerate(names, 1):
        column, key = columns.pop(0), column_key(name)
        if key in sheet.columns:
            raise InputError(f"{path}: two columns are named '{tidy(name)}'. Rename one.")
        if key:
            sheet.names[key] = tidy(name)
        if column is None:
            continue
        column = pc.utf8_trim_whitespace(column)
        if not begun and (begun := bool(last := column[-1].as_py())):
            alone = column_key(last).rstrip(":") in TOTALS and pc.equal(column, last).true_count < 2
            totals = key if alone else None
        if key and request.wanted(key):
            sheet.columns[key] = column
        elif not key and pc.any(pc.not_equal(column, "")).as_py():
            sheet.notes.append(f"{path.name}: column {number} has no name, and is left out.")
    return replace(sheet, totals=totals)
