"""The lines of a text file as columns, in one call of Arrow, where each line is one whole row.

That takes a tenth of the time of going row by row. Remarks, short rows, repeated headers and
doubtful quotes need the rules in rows.py, and a file that has any is left to those.
"""

import csv
import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from aclmpi.data.table.rows import ColumnBlock

LINE_END = re.compile(rb"\r\n?|\n")
# Arrow parses so many bytes at a time, which stay in the cache. A longer line is irregular.
BLOCK_BYTES = 2**19


def read_regular_lines(
    content: bytes, separator: str, *, first_line: int, header: list[str]
) -> ColumnBlock | None:
    """Return the rows from `first_line` on, without the empty ones; None if any line is irregular.

    Lines count from 1, and the first must be below the header.
    """
    line_before = next(itertools.islice(LINE_END.finditer(content), first_line - 2, None))
    start = line_before.end()
    if separator == " ":
        return None
    if b'"' in content:
        if content.find(b' "', start) >= 0:  # Arrow does not skip the spaces before a field
            return None
        # An empty row of our own comes last. It is lost if a quotation mark is never closed.
        content += b"\n" + separator.encode() * (len(header) - 1)

    columns = _parse_columns(memoryview(content)[start:], separator, width=len(header))
    if columns is None or len(columns[0]) != _count_lines(content, start):
        return None
    longest_cell = max(pc.max(pc.binary_length(column)).as_py() for column in columns)
    if longest_cell > csv.field_size_limit() or len(_find_rows(columns, header)):
        return None

    is_filled = np.ones(len(columns[0]), bool)
    is_filled[_find_rows(columns, [""] * len(header))] = False
    rows = np.flatnonzero(is_filled)
    if is_filled[: len(rows)].all():  # the usual case, which needs no copy
        columns = [column.slice(0, len(rows)) for column in columns]
    else:
        columns = [column.take(rows) for column in columns]
    return ColumnBlock(columns=columns, lines=first_line + rows)


def _parse_columns(body: memoryview, separator: str, *, width: int) -> list[pa.ChunkedArray] | None:
    """Return each column as text, or None if a row has another number of fields."""
    names = [str(place) for place in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=BLOCK_BYTES),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    return list(table.columns)


def _count_lines(content: bytes, start: int) -> int:
    line_ends = content.count(b"\n", start)
    if b"\r" in content:
        line_ends += content.count(b"\r", start) - content.count(b"\r\n", start)
    return line_ends if content.endswith((b"\n", b"\r")) else line_ends + 1


def _find_rows(columns: list[pa.ChunkedArray], cells: list[str]) -> np.ndarray:
    """Return the places of the rows that have these cells, but for spaces at their ends."""
    rows = np.arange(len(columns[0]))
    for column, cell in zip(columns, cells, strict=True):
        candidates = column if len(rows) == len(column) else column.take(rows)
        is_equal = pc.equal(pc.utf8_trim_whitespace(candidates), cell.strip())
        rows = rows[is_equal.to_numpy()]
        if len(rows) == 0:
            break
    return rows
