"""What every kind of file is read into: named columns of text, with each row's line number."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aclmpi.data.names import column_key, tidy
from aclmpi.data.table import limits
from aclmpi.data.table.cells import is_among, trim_spaces
from aclmpi.errors import CellError, InputError, suggest

TOTALS_WORDS = ("total", "totals", "grand total", "sum", "mean", "average", "summe", "gesamt")
MAX_QUOTED_CHARACTERS = 60


@dataclass(frozen=True, kw_only=True)
class SheetRequest:
    """What a reader is to look for in a file. Columns go by their `column_key`."""

    expected: set[str]  # the header is the row that has most of these columns
    is_wanted: Callable[[str], bool]  # the other columns' cells are not examined
    has_header: bool = True
    worksheet: str | None = None
    # For privacy: only the header may decide how a row is read, and never another row.
    row_by_row: bool = False
    durations_in_days: bool = True  # or else as the file stores them

    def count_expected(self, cells: list[str]) -> int:
        """Return how many of the expected columns a row names."""
        within_limit = cells[: limits.MAX_COLUMNS + 1]
        return len(self.expected.intersection(map(column_key, within_limit)))

    def is_whole_header(self, cells: list[str]) -> bool:
        """Return whether a row has several fields, and names every expected column."""
        return len(cells) > 1 and self.count_expected(cells) == len(self.expected)


@dataclass(frozen=True, kw_only=True)
class TotalsCell:
    """A row's first filled cell, which says "Total" or the like."""

    line: int
    column: str  # its key
    text: str


@dataclass(frozen=True, kw_only=True)
class Sheet:
    """One table as text. Both `names` and `columns` go by `column_key`."""

    path: Path
    names: dict[str, str]  # every column's name, as the file spells it
    columns: dict[str, pa.Array]  # the wanted columns' cells, without spaces at their ends
    lines: np.ndarray  # each row's line in the file, from 1
    separator: str | None  # None for a kind of file that stores numbers as numbers
    notes: list[str]  # for the user. Later steps add to it, and a selection of rows shares it
    totals_column: str | None  # the column in which the last row says "Total" or the like
    # Of a sheet that is read row by row, in which the last row is like any other.
    totals_cells: list[TotalsCell]

    @property
    def row_count(self) -> int:
        return len(self.lines)

    def add_note(self, note: str) -> None:
        """Add a note for the user, unless it is there already."""
        if note not in self.notes:
            self.notes.append(note)

    def select_rows(self, keep: np.ndarray) -> "Sheet":
        """Return the sheet with only the rows where `keep` is true."""
        if keep.all():
            return self
        mask = pa.array(keep)
        columns = {key: cells.filter(mask) for key, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[keep])

    def drop_totals_row(self) -> "Sheet":
        """Return the sheet without its last row, and add a note that it held totals."""
        last_line = self.lines[-1]
        self.notes.append(f"{self.path.name}: line {last_line} is skipped as a row of totals.")
        rest = self.select_rows(self.lines != last_line)
        _check_has_rows(rest.path, rest.lines)
        return rest

    def require_column(self, name: str, setting: str) -> str:
        """Return the key of the column that a `setting` names, or raise an InputError."""
        return require_column(self.path, self.names, name=name, setting=setting)

    def cell_error(self, key: str, row: int | np.integer, problem: str) -> CellError:
        """Return an error that says where a cell is and what it holds, followed by `problem`.

        `problem` goes on from the quoted cell, so it begins with a comma or a full stop.
        """
        text = self.columns[key][int(row)].as_py()
        quote = f"'{text[:MAX_QUOTED_CHARACTERS]}'"
        where = f"{self.path}, line {self.lines[row]}: column '{self.names[key]}'"
        return CellError(f"{where} has {quote}{problem}", quote)


def require_column(path: Path, names: Mapping[str, str], *, name: str, setting: str) -> str:
    """Return the key of `name`, or raise an InputError if it is not among a table's `names`."""
    key = column_key(name)
    if key not in names:
        hint = suggest(name, names.values())
        raise InputError(f"{path} has no column '{name}' ({setting}). {hint}")
    return key


def duration_note(path: Path, name: str) -> str:
    """Return the note on a column that the file stores as durations."""
    return f"{path.name}: the durations in '{tidy(name)}' are read in days."


def sheet_from_columns(
    path: Path,
    request: SheetRequest,
    *,
    header: list[str],
    columns: Iterable[pa.Array | None],
    lines: np.ndarray,
    separator: str | None = None,
    notes: Iterable[str] = (),
) -> Sheet:
    """Return the sheet that has the wanted ones among these columns of text.

    `columns` has an entry for each name in `header`, which is None if the column was left unread.
    They are taken one at a time, so that with a generator only one is ever held twice.
    """
    if not request.row_by_row:  # or a client's last row could not be removed
        _check_has_rows(path, lines)
    names: dict[str, str] = {}
    wanted_columns: dict[str, pa.Array] = {}
    all_notes = list(notes)
    totals_column = None
    totals_cells = []
    has_begun = np.zeros(len(lines), bool)

    for number, (name, untrimmed) in enumerate(zip(header, columns, strict=True), start=1):
        key = column_key(name)
        if key in wanted_columns:
            raise InputError(f"{path}: two columns are named '{tidy(name)}'. Rename one.")
        if key:
            names[key] = tidy(name)
        if untrimmed is None:
            continue

        cells = trim_spaces(untrimmed)
        # Only a row's first filled cell can mark it as a row of totals.
        is_filled = pc.not_equal(cells, "").to_numpy(zero_copy_only=False)
        begins_here = is_filled & ~has_begun
        has_begun |= is_filled
        if request.row_by_row:
            totals_cells += _find_totals_cells(cells.filter(begins_here), lines[begins_here], key)
        elif begins_here[-1] and _ends_in_totals_word(cells):
            totals_column = key

        if key and request.is_wanted(key):
            wanted_columns[key] = cells
        elif not key and is_filled.any():
            all_notes.append(f"{path.name}: column {number} has no name, and is left out.")

    return Sheet(
        path=path,
        names=names,
        columns=wanted_columns,
        lines=lines,
        separator=separator,
        notes=all_notes,
        totals_column=totals_column,
        totals_cells=totals_cells,
    )


def _ends_in_totals_word(cells: pa.Array) -> bool:
    """Return whether a column's last cell says "Total" or the like, as no other of its cells do."""
    last = cells[-1].as_py()
    return _is_totals_word(last) and pc.equal(cells, last).true_count == 1


def _find_totals_cells(cells: pa.Array, lines: np.ndarray, key: str) -> list[TotalsCell]:
    """Return those of a column's cells, on these lines, that say "Total" or the like."""
    words = [text for text in cells.unique().to_pylist() if _is_totals_word(text)]
    return [
        TotalsCell(line=int(lines[row]), column=key, text=cells[int(row)].as_py())
        for row in np.flatnonzero(is_among(cells, words))
    ]


def _is_totals_word(text: str) -> bool:
    return column_key(text).rstrip(":") in TOTALS_WORDS


def _check_has_rows(path: Path, lines: np.ndarray) -> None:
    if len(lines) == 0:
        raise InputError(f"{path} has no rows of data. Export it again.")
