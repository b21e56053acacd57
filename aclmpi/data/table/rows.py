"""From the rows of a text file or a workbook to a sheet: finding the header and the examples.

People put titles above a table, and remarks, empty rows and repeated headers inside it.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from aclmpi.data.table import limits
from aclmpi.data.table.sheets import Sheet, SheetRequest, sheet_from_columns
from aclmpi.errors import InputError, listing

# The header is looked for among this many rows.
HEADER_WITHIN = 50
# Python's strings take far more memory than Arrow's, so only about this many are held at once.
CELLS_PER_BLOCK = 2**15
# In a table that is no wider, a line with a single field may be an example that lost a field.
MAX_WIDTH_WITHOUT_REMARKS = 2

# A row's line number and its cells. A plain tuple, since a file may have millions.
NumberedRow = tuple[int, list[str]]


class ColumnBlock(NamedTuple):
    """Rows that are all examples, column by column."""

    columns: list[pa.ChunkedArray]
    lines: np.ndarray


class ReadAtOnce(Protocol):
    """A quick way to the rest of a file's rows."""

    def __call__(self, *, first_line: int, header: list[str]) -> ColumnBlock | None:
        """Return the examples from a line on, or None if the rows must be looked at one by one."""


def count_filled(cells: Sequence[str]) -> int:
    """Return how many of the cells hold more than spaces."""
    return len([cell for cell in cells if cell.strip()])


def find_header(first_rows: list[list[str]], request: SheetRequest) -> int:
    """Return the place of the header among a table's first rows.

    Of the rows that are over half as full as the fullest, it is the one that names most of the
    expected columns, and among those the fullest. If none names any, it is the first.

    When reading row by row, the rows below it have no say: it is the first that names them all.
    """
    if request.row_by_row:
        headers = (place for place, row in enumerate(first_rows) if request.is_whole_header(row))
        return next(headers, 0)

    filled = [count_filled(cells) for cells in first_rows]
    candidates = [place for place, count in enumerate(filled) if 2 * count > max(filled)]
    if not candidates:
        return 0
    expected = {place: request.count_expected(first_rows[place]) for place in candidates}
    if not any(expected.values()):
        return candidates[0]
    return max(candidates, key=lambda place: (expected[place], filled[place]))


def sheet_from_rows(
    path: Path,
    rows: Iterable[NumberedRow],
    request: SheetRequest,
    *,
    separator: str | None,
    read_at_once: ReadAtOnce | None = None,
) -> Sheet:
    """Return the sheet that these rows hold. Without a header, its columns are named 1, 2, …"""
    filled_rows = ((line, cells) for line, cells in rows if any(map(str.strip, cells)))
    first_rows = list(itertools.islice(filled_rows, HEADER_WITHIN))
    if not first_rows:
        raise InputError(f"{path} is empty. Export it again.")

    notes = []
    if request.has_header:
        place = find_header([cells for _, cells in first_rows], request)
        header_line, header = first_rows[place]
        first_rows = first_rows[place + 1 :]
        if place > 0:
            notes.append(
                f"{path.name}: the header is line {header_line}; what is above is skipped."
            )
    else:
        _, first_cells = first_rows[0]
        header = [str(number) for number in range(1, len(first_cells) + 1)]
    limits.check_columns(path, len(header))

    body = _ColumnBuilder(path, header, separator=separator, has_header=request.has_header)
    body.add_rows(iter(first_rows))
    body.add_rest(filled_rows, read_at_once)
    if body.remark_lines:
        lines = listing(body.remark_lines)
        notes.append(f"{path.name}: skipped as remarks, with a single field: line {lines}.")
    return sheet_from_columns(
        path,
        request,
        header=header,
        columns=body.take_columns(),
        lines=np.concatenate(body.lines_by_block),
        separator=separator,
        notes=notes,
    )


class _ColumnBuilder:
    """Collects the rows below a header into columns, passing over those that are no examples."""

    def __init__(
        self, path: Path, header: list[str], *, separator: str | None, has_header: bool
    ) -> None:
        self.lines_by_block = [np.zeros(0, np.int64)]
        self.remark_lines: list[int] = []
        self._path = path
        self._separator = separator
        self._row_count = 0
        self._header = header
        self._header_to_skip = header if has_header else None
        self._width = len(header)
        # A row may stop after the last column that has a name.
        named_columns = [number for number, name in enumerate(header, start=1) if name.strip()]
        self._min_width = max(named_columns, default=0)
        self._chunks_by_column: list[list[pa.Array]] = [[] for _ in header]

    def add_rows(self, rows: Iterator[NumberedRow]) -> None:
        rows_per_block = max(1, CELLS_PER_BLOCK // self._width)
        while block := list(itertools.islice(rows, rows_per_block)):
            self._add_examples(block)

    def add_rest(self, rows: Iterator[NumberedRow], read_at_once: ReadAtOnce | None) -> None:
        """Add the last of the rows: all at once if that can be done, and else one by one."""
        next_row = next(rows, None)
        if next_row is None:
            return
        line, _ = next_row
        block = read_at_once(first_line=line, header=self._header) if read_at_once else None
        if block is None:
            self.add_rows(itertools.chain([next_row], rows))
        else:
            self._add_block(block)

    def take_columns(self) -> Iterator[pa.Array]:
        """Yield each column as one array, and let go of its chunks."""
        while self._chunks_by_column:
            yield pa.chunked_array(
                self._chunks_by_column.pop(0), pa.large_string()
            ).combine_chunks()

    def _add_block(self, block: ColumnBlock) -> None:
        self._row_count += len(block.lines)
        limits.check_cells(self._path, self._row_count * self._width)
        self.lines_by_block.append(block.lines)
        for chunks, column in zip(self._chunks_by_column, block.columns, strict=True):
            chunks += column.chunks

    def _add_examples(self, rows: list[NumberedRow]) -> None:
        examples = []
        lines = []
        for line, cells in rows:
            if len(cells) != self._width:
                if self._is_remark(cells):
                    self.remark_lines.append(line)
                    continue
                cells = self._fit_to_width(line, cells)
            if cells != self._header_to_skip:
                examples.append(cells)
                lines.append(line)
        if not examples:
            return
        columns = [
            pa.chunked_array([pa.array(column, pa.large_string())])
            for column in zip(*examples, strict=True)
        ]
        self._add_block(ColumnBlock(columns=columns, lines=np.array(lines, np.int64)))

    def _is_remark(self, cells: list[str]) -> bool:
        if self._width <= MAX_WIDTH_WITHOUT_REMARKS:
            return False
        return len(cells) < self._min_width and count_filled(cells) == 1

    def _fit_to_width(self, line: int, cells: list[str]) -> list[str]:
        """Pad or trim a row's empty end, or raise an InputError if it does not fit the header."""
        width = self._width
        if len(cells) < self._min_width or count_filled(cells[width:]):
            raise InputError(
                f"{self._path}, line {line}: {len(cells)} fields where the header has {width}. "
                f"Complete the line, or quote the values that contain {self._separator!r}; "
                "or if every line begins with a row name, give that column a name."
            )
        padded = cells + [""] * width
        return padded[:width]
