"""The size of the largest table that is read. Readers check it before they run out of memory."""

from pathlib import Path

from aclmpi.errors import InputError

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_COLUMNS = 5000
MAX_CELLS = 200_000_000


def check_limit(path: Path, count: int, *, limit: int, unit: str) -> None:
    """Raise an InputError if the table at `path` has more than `limit` of some `unit`."""
    if count > limit:
        raise InputError(
            f"{path} has over {limit:,} {unit}, the limit for one table. Use a sample of it, or "
            "a folder with a file for each client."
        )


def check_bytes(path: Path, count: int) -> None:
    check_limit(path, count, limit=MAX_BYTES, unit="bytes")


def check_rows(path: Path, count: int) -> None:
    check_limit(path, count, limit=MAX_ROWS, unit="rows")


def check_columns(path: Path, count: int) -> None:
    check_limit(path, count, limit=MAX_COLUMNS, unit="columns")


def check_cells(path: Path, count: int) -> None:
    check_limit(path, count, limit=MAX_CELLS, unit="cells")
