"""What Python passes in place of a file or a name: DataFrames, functions and classes."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aclmpi.errors import InputError
from aclmpi.plugins import name_of

FRAME = "DataFrame"


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def plain(value: Any, objects: dict[str, Any], depth: int = 0) -> Any:
    """A config with names for its objects. These go into `objects`, a DataFrame as FRAME."""
    if depth > 6:
        return value
    if isinstance(value, Mapping):
        return {key: plain(item, objects, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, objects, depth + 1) for item in value]
    if is_frame(value):
        objects[FRAME] = value
        return FRAME
    if not (callable(value) or hasattr(value, "summary")):
        return value
    name = name_of(value).replace("<locals>.", "").replace("<lambda>", "lambda")
    while objects.setdefault(name, value) is not value:
        name += "_"
    return name


@contextmanager
def as_file(data: Any) -> Iterator[Path]:
    """A DataFrame is read as the Parquet file that it would be, which lasts for the block."""
    if isinstance(data, str | os.PathLike):
        yield Path(data)
        return
    if not is_frame(data):
        raise InputError(f"The data is a {type(data).__name__}. Give a path, or a DataFrame.")
    with tempfile.TemporaryDirectory(prefix="aclmpi-") as scratch:
        write_frame(data, path := Path(scratch, FRAME))
        try:
            yield path
        except InputError as error:
            message = str(error).replace(f"{path}, line", f"The {FRAME}, row")
            error.args = (message.replace(str(path), f"The {FRAME}"),)
            raise


def write_frame(frame: Any, path: Path) -> None:
    """An index counts as a column if it has a name, and no column has that."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    columns = []
    for _, column in frame.items():
        try:
            columns.append(pa.array(column, from_pandas=True))
        except (pa.ArrowException, OverflowError, TypeError):  # numbers and words in one column
            columns.append(pa.array(column.astype(str).where(column.notna()), from_pandas=True))
    pq.write_table(pa.table(columns, [str(name) for name in frame.columns]), path)
