"""CSV output in which a spreadsheet takes names and labels as text, never as formulas."""

import csv
import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

from aclmpi.errors import RunError
from aclmpi.storage.files import atomic_file
from aclmpi.text import printable

FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
SIGN_OR_NUMBER = re.compile(r"[+-]|[+-]?[\d.]+")

Row = Sequence[object]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    """Write a CSV file atomically, in UTF-8."""
    with atomic_file(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        _write_rows(text, header, rows)
        text.detach()


def print_rows(header: Sequence[str], rows: Iterable[Row]) -> None:
    """Write CSV to standard output, without characters that a terminal would act on."""
    try:
        _write_rows(sys.stdout, _printable_row(header), map(_printable_row, rows))
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        # Python flushes standard output again at exit, which would fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise RunError(f"Cannot write the output: {error.strerror}. Send it elsewhere.") from None


def as_text(value: object) -> object:
    """Return a cell's value, with an apostrophe in front if it would run as a formula."""
    if not isinstance(value, str):
        return value
    if FORMULA_START.match(value) and not SIGN_OR_NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _printable_row(row: Row) -> Row:
    return [printable(value) if isinstance(value, str) else value for value in row]


def _write_rows(file: IO[str], header: Row, rows: Iterable[Row]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(as_text, header))
    writer.writerows(map(as_text, row) for row in rows)
