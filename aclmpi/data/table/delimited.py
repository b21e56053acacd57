"""Reading CSV and its kin, with whichever separator and encoding the file has."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aclmpi.data.sources.reading import open_decompressed
from aclmpi.data.table import limits
from aclmpi.data.table.rows import HEADER_WITHIN, NumberedRow, sheet_from_rows
from aclmpi.data.table.sheets import Sheet, SheetRequest
from aclmpi.errors import CellError, InputError
from aclmpi.text import UNICODE, decode

# Of those that fit equally well, the first is taken. So where commas split the lines no better
# than another separator does, they are decimal commas.
SEPARATORS = "|\t;,"
LINE_ENDS = "\n\r"

MAX_LINE_BYTES = 2**22
# More than a table may have columns, since a spreadsheet may add empty fields to a line.
MAX_FIELDS = 2**15
SCAN_BLOCK_BYTES = 2**18

# An accented letter's UTF-8 bytes, read as Windows-1252. No word has these pairs.
MISREAD_UTF8 = re.compile("Ã[\xa1-\xbf]")
# A last line of our own, which shows whether a quotation mark swallowed the end of the file.
END_MARKER = "\0"
MAX_QUOTED_CHARACTERS = 20


def read_delimited(path: Path, request: SheetRequest) -> Sheet:
    """Return the sheet in a text file, which may be compressed."""
    _check_size(path)
    content, encoding = _read_as_utf8(path)
    separator = max(
        SEPARATORS, key=lambda candidate: _try_separator(path, content, candidate, request)
    )
    rows = _parse_rows(path, content, separator)
    sheet = sheet_from_rows(path, rows, request, separator=separator)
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


def _read_as_utf8(path: Path) -> tuple[bytes, str]:
    """Return the file's text in UTF-8, which takes least memory, and the encoding that it had."""
    with open_decompressed(path) as file:
        text, encoding = decode(file.read(), path)
    misread = MISREAD_UTF8.search(text) if encoding == "cp1252" else None
    if misread:
        line = text.count("\n", 0, misread.start()) + 1
        raise InputError(
            f"{path}, line {line}: the file mixes UTF-8 with another encoding. "
            "Save it again as UTF-8."
        )
    return text.encode(), encoding


@dataclass(frozen=True, order=True, kw_only=True)
class _SeparatorFit:
    """How well a separator splits a file's first rows. More is better, field by field."""

    expected_columns: int  # the most that any one row names
    median_width: int


def _try_separator(
    path: Path, content: bytes, separator: str, request: SheetRequest
) -> _SeparatorFit:
    """Return how well a separator splits the file's first rows."""
    first_rows = []
    # If this is the right separator, the error is met again when the whole file is parsed.
    with contextlib.suppress(CellError):
        for _, cells in itertools.islice(_parse_rows(path, content, separator), HEADER_WITHIN):
            first_rows.append(cells)

    expected_columns = 0
    if request.has_header:
        split_rows = [cells for cells in first_rows if len(cells) > 1]
        expected_columns = max(map(request.count_expected, split_rows), default=0)
    widths = sorted(len(cells) for cells in first_rows if cells)
    median_width = widths[len(widths) // 2] if widths else 1
    return _SeparatorFit(expected_columns=expected_columns, median_width=median_width)


def _parse_rows(path: Path, content: bytes, separator: str) -> Iterator[NumberedRow]:
    """Yield each row of UTF-8 `content`, with the line on which it starts."""
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    lines = itertools.chain(text, [END_MARKER])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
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
