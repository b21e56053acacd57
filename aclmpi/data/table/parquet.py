"""A Parquet file, or a folder of parts such as Spark, Dask and pandas write."""

from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from aclmpi.data.names import column_key, natural_order
from aclmpi.data.sources.folders import files_below
from aclmpi.data.sources.formats import damaged
from aclmpi.data.table import sheets
from aclmpi.data.table.sheets import Request, Sheet, sheet_of, within
from aclmpi.errors import InputError

NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
BATCH_ROWS = 1024


def parts_of(folder: Path) -> list[Path]:
    found = (path for path in files_below(folder) if path.suffix.lower() in (".parquet", ".pq"))
    kept = (p for p in found if not any(n.startswith("_") for n in p.relative_to(folder).parts))
    return sorted(kept, key=lambda path: natural_order(str(path)))


def read_parquet(path: Path, request: Request) -> Sheet:
    import pyarrow.parquet as pq

    files = parts_of(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} is a folder with no Parquet files. Name a table's file.")
    names: list[str] = []
    columns: dict[str, list[pa.Array]] = {}
    rows = size = 0
    for part in files:
        # A folder such as site=North stands for a column that the files below it lack.
        folders = (name.partition("=") for name in part.relative_to(path).parts[:-1])
        fixed = {unquote(key): unquote(value) for key, equals, value in folders if equals}
        try:
            with pq.ParquetFile(part) as file:
                stored, count = file.schema_arrow.names, file.metadata.num_rows
                own = [*stored, *(name for name in fixed if name not in stored)]
                if sorted(own) != sorted(names := names or own):
                    raise InputError(f"{part} has other columns than {files[0]}. Export it again.")
                within(path, len(names), sheets.MAX_COLUMNS, "columns")
                wanted = [name for name in names if request.wanted(column_key(name))]
                within(path, rows := rows + count, sheets.MAX_ROWS, "rows")
                within(path, rows * len(wanted), sheets.MAX_CELLS, "cells")
                read, batches = [name for name in wanted if name in stored], []
                for batch in file.iter_batches(BATCH_ROWS, columns=read):
                    batches.append(batch)
                    within(path, size := size + batch.nbytes, 2 * sheets.MAX_BYTES, "bytes")
        except (pa.ArrowException, OSError) as error:
            raise damaged(part, error) from None
        for name in dict.fromkeys(wanted) if count else ():
            if name in stored:
                place = batches[0].schema.names.index(name)
                cells = _as_text(pa.chunked_array([b[place] for b in batches]), name, part)
            else:
                value = fixed[name].replace(NO_PARTITION, "")
                cells = pa.repeat(pa.scalar(value, pa.large_string()), count)
            columns.setdefault(name, []).append(cells)
    whole = {name: pa.concat_arrays(columns.pop(name)) for name in list(columns)}
    empty = Sheet(path, {}, {}, np.arange(rows) + 1)
    return sheet_of(empty, names, [whole.get(name) for name in names], request)


def _as_text(column: pa.ChunkedArray, name: str, path: Path) -> pa.Array:
    try:
        return column.cast(pa.large_string()).fill_null("").combine_chunks()
    except pa.ArrowException:
        raise InputError(
            f"{path}: column '{name}' holds {column.type}, not one number or word a row. "
            "List it in data.ignore."
        ) from None
