"""CSV and its kin."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from aclmpi.data.sources.formats import opened
from aclmpi.data.table import sheets
from aclmpi.data.table.sheets import HEADER_WITHIN, Request, Row, Sheet, assembled, within
from aclmpi.errors import CellError, InputError
from aclmpi.text import UNICODE, decode

SEPARATORS = ",;\t|"
MAX_LINE_BYTES = 2**22
MAX_FIELDS = 2**15  # with the empty ones that a spreadsheet may add to a line


def read_delimited(path: Path, request: Request) -> Sheet:
    _check_size(path)
    with opened(path) as file:
        text, encoding = decode(file.read(), path)
    # No word has these pairs, which are an accented letter's UTF-8 bytes.
    if encoding == "cp1252" and (found := re.search("Ã[\xa1-\xbf]", text)):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(
            f"{path}, line {line}: the file mixes UTF-8 with another encoding. "
            "Save it again as UTF-8."
        )
    data = text.encode()
    del text

    def fit(separator: str) -> tuple[int, int]:
        head: list[Row] = []
        with contextlib.suppress(CellError):  # if this is the separator, it comes up again
            head.extend(itertools.islice(_rows(data, separator, path), HEADER_WITHIN))
        widths = sorted(len(cells) for _, cells in head if cells) or [1]
        found = max((request.matches(cells) for _, cells in head if len(cells) > 1), default=0)
        return found if request.header else 0, widths[len(widths) // 2]

    # Where commas split no better than another separator, they are decimal commas.
    separator = max(SEPARATORS[::-1], key=fit)
    sheet = assembled(path, _rows(data, separator, path), request, separator)
    if encoding not in UNICODE:
        sheet.notes.append(
            f"{path.name} is read as {encoding}. If its letters look wrong, save it as UTF-8."
        )
    return sheet


def _check_size(path: Path) -> None:
    """In a pass that keeps nothing, since a small compressed file can hold any amount."""
    size, unended, marks = 0, 0, f"\n\r{SEPARATORS}".encode()
    counts = np.zeros(len(marks), np.int64)
    with opened(path) as file:
        while block := file.read(2**18):
            values = np.frombuffer(block, np.uint8)
            size += len(block)
            counts += [np.count_nonzero(values == mark) for mark in marks]
            end = max(block.rfind(b"\n"), block.rfind(b"\r"))
            unended = len(block) - end if end >= 0 else unended + len(block)
            within(path, size, sheets.MAX_BYTES, "bytes")
            within(path, counts[:2].max() - HEADER_WITHIN, sheets.MAX_ROWS, "rows")
            within(path, counts[2:].max(), sheets.MAX_CELLS, "cells")
            if unended > MAX_LINE_BYTES:
                raise InputError(
                    f"{path} has a line of over {MAX_LINE_BYTES:,} bytes, the limit. "
                    "Export it again, with a line for each row."
                )


def _rows(data: bytes, separator: str, path: Path) -> Iterator[Row]:
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    # A last line of our own shows whether a quotation mark swallowed the end of the file.
    reader = csv.reader(itertools.chain(text, ["\0"]), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells == ["\0"]:
                return
            if len(cells) > MAX_FIELDS:
                within(path, len(cells), sheets.MAX_COLUMNS, "columns")
            if cells and cells[-1].endswith("\0"):
                raise csv.Error("a quotation mark is never closed")
            most = max(cells, key=len) if reader.line_num > line + 1 else ""
            if most.count(separator) > 2 * len(cells):
                raise CellError(
                    f"{path}, line {line}: a quotation mark swallows the next lines, from "
                    f"'{most[:20]}'. Mend the quotes there.",
                    f"'{most[:20]}'",
                )
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise CellError(f"{path}, line {line}: {error}. Mend the quotes there.") from None
