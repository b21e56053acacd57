"""A table's file, read as the kind of file that it is."""

from collections.abc import Callable, Sequence
from pathlib import Path

from aclmpi.config import DataConfig
from aclmpi.data.names import column_key
from aclmpi.data.sources.folders import file_size
from aclmpi.data.sources.formats import opened
from aclmpi.data.table import sheets
from aclmpi.data.table.delimited import read_delimited
from aclmpi.data.table.parquet import read_parquet
from aclmpi.data.table.workbooks import read_workbook

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".parquet", *WORKBOOKS)


def table_stem(path: Path) -> str | None:
    """A table file's name without its endings, or None for another kind of file."""
    plain = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    return plain.stem if plain.suffix.lower() in SUFFIXES else None


def read_sheet(
    path: Path, expected: Sequence[str], wanted: Callable[[str], bool], config: DataConfig
) -> sheets.Sheet:
    request = sheets.Request(set(map(column_key, expected)), wanted, config.header, config.sheet)
    if path.is_dir():
        return read_parquet(path, request)
    sheets.within(path, file_size(path), sheets.MAX_BYTES, "bytes")
    with opened(path) as file:
        magic = file.read(4)
    if magic == b"PAR1" or path.suffix.lower() == ".parquet":
        return read_parquet(path, request)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or path.suffix.lower() in WORKBOOKS:
        return read_workbook(path, request)
    return read_delimited(path, request)
