"""A CSV, Parquet or Excel file as named columns of text, with each row's line number."""

import contextlib
import csv
import io
import itertools
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aclmpi.config import DataConfig
from aclmpi.data.folders import file_size
from aclmpi.data.formats import damaged, opened
from aclmpi.data.names import column_key, tidy
from aclmpi.errors import InputError, listing, suggest
from aclmpi.text import decode

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_COLUMNS = 5000
MAX_CELLS = 200_000_000
HEADER_WITHIN = 50
SEPARATORS = ",;\t|"
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".parquet", *WORKBOOKS)
TOTALS = ("total", "totals", "grand total", "sum", "mean", "average", "summe", "gesamt")

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Sheet:
    """Columns go by `column_key`; `names` has their spelling. Cells have no outer spaces."""

    path: Path
    names: dict[str, str]
    columns: dict[str, pa.Array]
    lines: np.ndarray
    separator: str | None = None  # None where numbers were stored as numbers
    notes: list[str] = field(default_factory=list)

    def rows(self, keep: np.ndarray) -> "Sheet":
        if keep.all():
            return self
        mask = pa.array(keep)
        columns = {key: column.filter(mask) for key, column in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[keep])

    def cell(self, key: str, row: int | np.integer) -> str:
        """Where a cell is and what it holds, for a message."""
        text = self.columns[key][int(row)].as_py()
        return f"{self.path}, line {self.lines[row]}: column '{self.names[key]}' has '{text[:60]}'"

    def require(self, name: str, setting: str) -> str:
        if (key := column_key(name)) not in self.columns:
            hint = suggest(name, self.names.values())
            raise InputError(f"{self.path} has no column '{name}' ({setting}). {hint}")
        return key


def table_stem(path: Path) -> str | None:
    """A table file's name without its endings, or None for another kind of file."""
    plain = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    return plain.stem if plain.suffix.lower() in SUFFIXES else None


def read_sheet(path: Path, expected: Sequence[str], config: DataConfig) -> Sheet:
    """The header is the row that has most of the `expected` column names."""
    _within(path, file_size(path), MAX_BYTES, "bytes")
    keys = {column_key(name) for name in expected}
    with opened(path) as file:
        magic = file.read(4)
    if magic == b"PAR1" or path.suffix.lower() == ".parquet":
        sheet = _parquet(path)
    elif magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or path.suffix.lower() in WORKBOOKS:
        sheet = _assembled(path, _worksheet(path, keys, config.sheet), keys, config.header, None)
    else:
        sheet = _delimited(path, keys, config.header)
    if len(sheet.lines) == 0:
        raise InputError(f"{path} has no rows of data. Export it again.")
    return sheet


def _within(path: Path, count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(
            f"{path} has over {most:,} {what}, the limit for one table. Use a sample of it, or "
            "a folder with a file for each client."
        )


def _delimited(path: Path, keys: set[str], header: bool) -> Sheet:
    with opened(path) as file:
        blocks, size = [], 0
        while block := file.read(2**24):
            blocks.append(block)
            size += len(block)
            _within(path, size, MAX_BYTES, "bytes")
    data = decode(b"".join(blocks), path).encode()
    del blocks
    _within(path, max(data.count(b"\n"), data.count(b"\r")) - HEADER_WITHIN, MAX_ROWS, "rows")

    def rows(separator: str) -> Iterator[Row]:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
        # A last line of our own shows whether a quotation mark swallowed the end of the file.
        reader = csv.reader(
            itertools.chain(text, ["\0"]), delimiter=separator, skipinitialspace=True
        )
        line = 1
        try:
            for cells in reader:
                if cells == ["\0"]:
                    return
                if cells and cells[-1].endswith("\0"):
                    raise csv.Error("a quotation mark is never closed")
                if reader.line_num > line + 1 and (most := max(cells, key=len)).count(
                    separator
                ) > 2 * len(cells):
                    raise csv.Error(f"a quotation mark swallows the next lines, from '{most[:20]}'")
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}, line {line}: {error}. Mend the quotes there.") from None

    def fit(separator: str) -> tuple[int, int]:
        head: list[Row] = []
        with contextlib.suppress(InputError):  # if this is the separator, it comes up again
            head.extend(itertools.islice(rows(separator), HEADER_WITHIN))
        widths = sorted(len(cells) for _, cells in head if cells) or [0]
        found = max((_matches(cells, keys) for _, cells in head if len(cells) > 1), default=0)
        return found if header else 0, widths[len(widths) // 2]

    # Where commas split no better than another separator, they are decimal commas.
    separator = max(SEPARATORS[::-1], key=fit)
    return _assembled(path, rows(separator), keys, header, separator)


def _matches(cells: list[str], keys: set[str]) -> int:
    return len(keys.intersection(map(column_key, cells[: MAX_COLUMNS + 1])))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _worksheet(path: Path, keys: set[str], wanted: str | None) -> Iterator[Row]:
    from python_calamine import CalamineError, CalamineWorkbook

    def rows(name: str) -> Iterator[Row]:
        cells = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
        return ((n, [_text(value) for value in row]) for n, row in enumerate(cells, 1))

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _within(path, sum(m.file_size for m in archive.infolist()), MAX_BYTES, "bytes")
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        names = workbook.sheet_names
        if wanted and wanted not in names:
            raise InputError(f"{path} has no sheet '{wanted}'. {suggest(wanted, names)}")
        if wanted or len(names) == 1:
            return rows(wanted or names[0])
        heads = {name: list(itertools.islice(rows(name), HEADER_WITHIN)) for name in names}
        fits = {n: max(_matches(cells, keys) for _, cells in h) for n, h in heads.items() if h}
        best = [name for name, fit in fits.items() if fit == max(fits.values())]
        if len(best) > 1:
            raise InputError(
                f"{path}: the sheets {listing(best)} fit equally. Name one in data.sheet."
            )
        return rows(best[0]) if best else iter([])
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise damaged(path, error) from None


def _text(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _parquet(path: Path) -> Sheet:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            _within(path, file.metadata.num_rows, MAX_ROWS, "rows")
            _within(path, file.metadata.num_rows * file.metadata.num_columns, MAX_CELLS, "cells")
            table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise damaged(path, error) from None
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            columns.append(column.cast(pa.large_string()).fill_null("").combine_chunks())
        except pa.ArrowException:
            raise InputError(
                f"{path}: column '{name}' holds {column.type}. Leave it out."
            ) from None
    return _sheet(path, table.column_names, columns, np.arange(len(table)) + 1, None, [])


def _assembled(
    path: Path, rows: Iterable[Row], keys: set[str], header: bool, separator: str | None
) -> Sheet:
    filled = (row for row in rows if any(map(str.strip, row[1])))
    head, notes = list(itertools.islice(filled, HEADER_WITHIN)), []
    if not head:
        raise InputError(f"{path} is empty. Export it again.")
    names = [str(n + 1) for n in range(len(head[0][1]))]
    if header:
        fits = [(_matches(cells, keys), _filled(cells)) for _, cells in head]
        # With no name to go by, the first row about as full as the fullest.
        fullest = max(count for _, count in fits)
        wide = [i for i, (_, count) in enumerate(fits) if 2 * count > fullest]
        at = max(wide, key=lambda i: fits[i][0])
        if at:
            notes.append(
                f"{path.name}: the header is line {head[at][0]}; what is above is skipped."
            )
        names, head = head[at][1], head[at + 1 :]
    _within(path, len(names), MAX_COLUMNS, "columns")

    width, lines, remarks = len(names), [], []
    named = max((i + 1 for i, name in enumerate(names) if name.strip()), default=0)
    parts: list[list[pa.Array]] = [[] for _ in names]
    body = itertools.chain(head, filled)
    while block := list(itertools.islice(body, max(1, 2**15 // width))):
        kept = []
        for line, cells in block:
            if len(cells) != width:
                if _filled(cells) == 1 and len(cells) < named and width > 2:
                    remarks.append(line)
                    continue
                if len(cells) < named or _filled(cells[width:]):
                    raise InputError(
                        f"{path}, line {line}: {len(cells)} fields where the header has {width}. "
                        f"Complete the line, or quote the values that contain {separator!r}."
                    )
                cells = (cells + [""] * width)[:width]
            if cells == names and header:
                continue
            kept.append(cells)
            lines.append(line)
        for part, values in zip(parts, zip(*kept, strict=True), strict=False):
            part.append(pa.array(values, pa.large_string()))
        _within(path, len(lines) * width, MAX_CELLS, "cells")
    if remarks:
        notes.append(
            f"{path.name}: skipped as remarks, with a single field: line {listing(remarks)}."
        )
    columns = [pa.chunked_array(parts.pop(0), pa.large_string()).combine_chunks() for _ in names]
    return _sheet(path, names, columns, np.array(lines, np.int64), separator, notes)


def _sheet(
    path: Path,
    names: list[str],
    columns: list[pa.Array],
    lines: np.ndarray,
    separator: str | None,
    notes: list[str],
) -> Sheet:
    sheet = Sheet(path, {}, {}, lines, separator, notes)
    first_cells = ""
    for number, name in enumerate(names, 1):
        column, key = pc.utf8_trim_whitespace(columns.pop(0)), column_key(name)
        if len(lines):
            first_cells = first_cells or column[-1].as_py()
        if key in sheet.columns:
            raise InputError(f"{path}: two columns are named '{tidy(name)}'. Rename one.")
        if key:
            sheet.names[key], sheet.columns[key] = tidy(name), column
        elif pc.any(pc.not_equal(column, "")).as_py():
            notes.append(f"{path.name}: column {number} has no name, and is left out.")
    if column_key(first_cells).rstrip(":") in TOTALS:
        column = next(c for c in sheet.columns.values() if c[-1].as_py())
        if pc.sum(pc.equal(column, first_cells)).as_py() == 1:
            notes.append(f"{path.name}: line {lines[-1]} is skipped as a row of totals.")
            return sheet.rows(lines != lines[-1])
    return sheet
