"""CSV output in which names and labels stay text."""

import csv
import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

from aclmpi.errors import RunError
from aclmpi.storage.files import atomically
from aclmpi.text import printable


def as_text(value: object) -> object:
    """A spreadsheet runs a cell such as =1+1, unless an apostrophe comes first."""
    risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if risky and not re.fullmatch(r"[+-]|[+-]?[\d.]+", str(value)) else value


def _write_rows(file: IO[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(as_text, header))
    writer.writerows(map(as_text, row) for row in rows)


def print_rows(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """To standard output, which may well end at a terminal."""

    def shown(row: Sequence[Any]) -> list[Any]:
        return [printable(value) if isinstance(value, str) else value for value in row]

    try:
        _write_rows(sys.stdout, shown(header), map(shown, rows))
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit tries again
        raise RunError(f"Cannot write the output: {error.strerror}. Send it elsewhere.") from None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomically(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        _write_rows(text, header, rows)
        text.detach()
