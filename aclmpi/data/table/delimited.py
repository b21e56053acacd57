"""Reading CSV and its kin, with whichever separator and encoding the file has."""

import contextlib
import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from aclmpi.data.sources.reading import open_decompressed
from aclmpi.data.table import limits
from aclmpi.data.table.encodings import read_as_utf8, read_without_guessing
from aclmpi.data.table.regular_lines import read_regular_lines
from aclmpi.data.table.rows import HEADER_WITHIN, NumberedRow, sheet_from_rows
from aclmpi.data.table.sheets import Sheet, SheetRequest
from aclmpi.errors import CellError, InputError
from aclmpi.text import UNICODE

# Of those that fit equally well, the first is taken. So where commas split the lines no better
# than another separator does, they are decimal commas.
SEPARATORS = "|\t;,"
LINE_ENDS = "\n\r"
TAB_SUFFIXES = {".tsv", ".tab"}

MAX_LINE_BYTES = 2**22
# More than a table may have columns, since a spreadsheet may add empty fields to a line.
MAX_FIELDS = 2**15
SCAN_BLOCK_BYTES = 2**18

# A last line of our own, which shows whether a quotation mark swallowed the end of the file.
END_MARKER = "\0"
MAX_QUOTED_CHARACTERS = 20


def read_delimited(path: Path, request: SheetRequest) -> Sheet:
    """Return the sheet in a text file, which may be compressed."""
    _check_size(path)
    if request.row_by_row:
        content, encoding = read_without_guessing(path)
        separator = _separator_of_header(path, content, request)
    else:
        content, encoding = read_as_utf8(path)
        separator = _choose_separator(path, content, request)
    # Leniently parsed, one row's stray quotation mark could swallow the next row unnoticed.
    rows = _parse_rows(path, content, separator, strict=request.row_by_row)
    has_row_names = _has_row_names(path, content, separator, request)
    if has_row_names:
        rows = _without_row_names(rows)
    read_at_once = None
    if not (request.row_by_row or has_row_names):
        read_at_once = partial(read_regular_lines, content, separator)
    sheet = sheet_from_rows(path, rows, request, separator=separator, read_at_once=read_at_once)
    if has_row_names:
        sheet.add_note(f"{path.name}: each line begins with a row name, as R writes: left out.")
    if encoding not in UNICODE:
        sheet.notes.append(
            f"{path.name} is read as {encoding}. If its letters look wrong, save it as UTF-8."
        )
    return sheet


def _check_size(path: Path) -> None:
    """Raise an InputError if the file is past a limit, judging by its line ends and separators.

    This pass keeps nothing in memory, since a small compressed file can hold any amount.
    """
    byte_count = 0
    open_line_bytes = 0
    counts: Counter[str] = Counter()
    with open_decompressed(path) as file:
        while block := file.read(SCAN_BLOCK_BYTES):
            byte_count += len(block)
            byte_values = np.frombuffer(block, np.uint8)
            for character in LINE_ENDS + SEPARATORS:
                counts[character] += int(np.count_nonzero(byte_values == ord(character)))
            last_line_end = max(block.rfind(b"\n"), block.rfind(b"\r"))
            if last_line_end >= 0:
                open_line_bytes = len(block) - last_line_end
            else:
                open_line_bytes += len(block)

            limits.check_bytes(path, byte_count)
            limits.check_rows(path, max(counts[end] for end in LINE_ENDS) - HEADER_WITHIN)
            limits.check_cells(path, max(counts[separator] for separator in SEPARATORS))
            if open_line_bytes > MAX_LINE_BYTES:
                raise InputError(
                    f"{path} has a line of over {MAX_LINE_BYTES:,} bytes, the limit. "
                    "Export it again, with a line for each row."
                )


@dataclass(frozen=True, order=True, kw_only=True)
class _SeparatorFit:
    """How well a separator splits a file's first rows. More is better, field by field."""

    expected_columns: int  # the most that any one row names
    median_width: int


def _choose_separator(path: Path, content: bytes, request: SheetRequest) -> str:
    """Return the separator that fits best. It is a space, as R's is, only if no other fits."""
    fits = {each: _try_separator(path, content, each, request) for each in SEPARATORS}
    best = max(fits, key=lambda each: fits[each])
    if fits[best].expected_columns > 0 or not request.expected:
        return best
    by_spaces = _try_separator(path, content, " ", request)
    return " " if by_spaces.expected_columns == len(request.expected) else best


def _has_row_names(path: Path, content: bytes, separator: str, request: SheetRequest) -> bool:
    """Return whether each of the first rows begins with a name, for which the header has no field.

    A decimal comma in every row would also add a field, so between commas R's quotes are needed.
    """
    if request.row_by_row or not request.has_header:
        return False
    if separator == "," and not content.startswith(b'"'):
        return False
    first_rows = [cells for _, cells in _parse_first_rows(path, content, separator) if cells]
    if len(first_rows) < 2:
        return False
    header, *rows = first_rows
    return (
        request.count_expected(header) > 0
        and all(len(cells) == len(header) + 1 for cells in rows)
        and any(cells[-1].strip() for cells in rows)
        and len({cells[0] for cells in rows}) == len(rows)
    )


def _without_row_names(rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    """Yield the header as it is, and then each row less its first field."""
    filled_rows = (row for row in rows if row[1])
    yield next(filled_rows)
    for line, cells in filled_rows:
        yield line, cells[1:]


def _try_separator(
    path: Path, content: bytes, separator: str, request: SheetRequest
) -> _SeparatorFit:
    """Return how well a separator splits the file's first rows."""
    first_rows = [cells for _, cells in _parse_first_rows(path, content, separator)]
    expected_columns = 0
    if request.has_header:
        split_rows = [cells for cells in first_rows if len(cells) > 1]
        expected_columns = max(map(request.count_expected, split_rows), default=0)
    widths = sorted(len(cells) for cells in first_rows if cells)
    median_width = widths[len(widths) // 2] if widths else 1
    return _SeparatorFit(expected_columns=expected_columns, median_width=median_width)


def _separator_of_header(path: Path, content: bytes, request: SheetRequest) -> str:
    """Return the separator by the header alone, which is the first row to name all it should.

    With no header to go by, it is a tab or a comma, as the file's name suggests.
    """
    if not request.has_header:
        return "\t" if TAB_SUFFIXES.intersection(map(str.lower, path.suffixes)) else ","

    ranking = {}
    for separator in SEPARATORS:
        for line, cells in _parse_first_rows(path, content, separator):
            if request.is_whole_header(cells):
                ranking[separator] = (line, -len(cells))  # the earliest, and then the widest
                break
    if ranking:
        return min(ranking, key=lambda separator: ranking[separator])
    # The run will stop for want of a column, so this only makes that error a helpful one.
    return max(SEPARATORS, key=lambda candidate: _try_separator(path, content, candidate, request))


def _parse_first_rows(path: Path, content: bytes, separator: str) -> list[NumberedRow]:
    """Return the rows among which the header lies, as far as this separator can parse them."""
    first_rows = []
    # If this is the right separator, the error is met again when the whole file is parsed.
    with contextlib.suppress(CellError):
        for row in itertools.islice(_parse_rows(path, content, separator), HEADER_WITHIN):
            first_rows.append(row)
    return first_rows


def _parse_rows(
    path: Path, content: bytes, separator: str, *, strict: bool = False
) -> Iterator[NumberedRow]:
    """Yield each row of UTF-8 `content`, with the line on which it starts."""
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    lines = itertools.chain(text, [END_MARKER])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    end_row = [END_MARKER]
    line = 1
    try:
        for cells in reader:
            if cells == end_row:
                return
            if len(cells) > MAX_FIELDS:
                limits.check_columns(path, len(cells))
            if cells and cells[-1].endswith(END_MARKER):
                raise csv.Error("a quotation mark is never closed")
            if reader.line_num > line + 1:
                _check_no_rows_swallowed(path, line, cells, separator)
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise CellError(f"{path}, line {line}: {error}. Mend the quotes there.") from None


def _check_no_rows_swallowed(path: Path, line: int, cells: list[str], separator: str) -> None:
    """Raise a CellError if a row of several lines has a cell with over two rows' separators.

    A quoted text may have line breaks. But this one is what lies between two stray quotes.
    """
    longest = max(cells, key=len)
    if longest.count(separator) > 2 * len(cells):
        quote = f"'{longest[:MAX_QUOTED_CHARACTERS]}'"
        raise CellError(
            f"{path}, line {line}: a quotation mark swallows the next lines, from {quote}. "
            "Mend the quotes there.",
            quote,
        )
