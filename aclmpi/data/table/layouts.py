"""Who a table's clients are and which rank reads each, for both ways of laying the data out.

Either one file has a column that names each row's client, and every rank reads that file; or a
folder has a file for each client, and a rank reads only its own.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import check_client_count
from aclmpi.data.names import natural_order
from aclmpi.data.sources.folders import ClientEntry, file_size, place_clients, visible_entries
from aclmpi.data.table.categories import CategoryColumn
from aclmpi.data.table.client_rows import ClientRows
from aclmpi.data.table.columns import ParsedTable
from aclmpi.data.table.examples import read_client_column, read_examples
from aclmpi.data.table.files import table_stem
from aclmpi.data.table.parquet import find_parts
from aclmpi.data.table.spellings import rank_spellings, spelling_notes
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.placement import place
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.storage.files import checksum

IS_FOLDER = Label("whether data.path is a folder of clients' files", Content.PUBLIC)
FILE_CHECKSUM = Label("the checksum of the table's file", Content.STATISTIC)
ROWS_BY_CLIENT = Label("each client's number of rows, by the spelling of its name", Content.SIZES)


class RowSource(Protocol):
    def read(self, clients: np.ndarray) -> list[ClientRows]:
        """Return the rows of the clients with these numbers, with no help from other ranks."""


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    """A table's clients, as every rank knows them. A client's number is its place in `names`."""

    names: list[str]
    owners: np.ndarray  # the rank that loads each client
    movable: np.ndarray | bool  # whether every rank can read each client
    rows: RowSource
    notes: list[str]


@dataclass(frozen=True)
class OneFile:
    """The rows of all clients, which every rank has already read."""

    table: ParsedTable
    client_of_row: np.ndarray

    def read(self, clients: np.ndarray) -> list[ClientRows]:
        rows = np.flatnonzero(np.isin(self.client_of_row, clients))
        return [ClientRows(table=self.table, rows=rows, clients=self.client_of_row[rows])]


@dataclass(frozen=True)
class FilePerClient:
    """The files of the clients that this rank can see, which are opened only on request."""

    paths: dict[int, Path]
    config: DataConfig

    def read(self, clients: np.ndarray) -> list[ClientRows]:
        return [self._read_file(client) for client in clients]

    def _read_file(self, client: int) -> ClientRows:
        table = read_examples(self.paths[client], self.config)
        row_count = table.sheet.row_count
        return ClientRows(
            table=table, rows=np.arange(row_count), clients=np.full(row_count, client)
        )


def find_layout(config: DataConfig, world: World) -> TableLayout:
    """Return the clients at `data.path`, and the rank that loads each. Every rank must call it."""
    path = config.path
    assert path is not None
    # A host that keeps no client need not have the folder.
    if any(world.aggregator.collect(IS_FOLDER, is_folder_of_clients(path, config))):
        return _lay_out_folder(path, config, world)
    return _lay_out_file(path, config, world)


def is_folder_of_clients(path: Path, config: DataConfig) -> bool:
    """Return whether `path` has a file for each client, rather than the parts of one table."""
    if not path.is_dir():
        return False
    parts = find_parts(path)
    if not parts:
        return True
    top_level_names = (part.relative_to(path).parts[0] for part in parts)
    is_partitioned = any("=" in name for name in top_level_names)  # as in site=North
    return not (is_partitioned or config.client or path.suffix == ".parquet")


def _lay_out_file(path: Path, config: DataConfig, world: World) -> TableLayout:
    """Read the one file, and find its clients in the column that `data.client` names."""
    with world.agreement():
        table = read_examples(path, config)
        if config.client is None:
            raise InputError(
                f"Set data.client to the column of {path.name} that names each row's "
                f"client, one of: {listing(table.sheet.names.values(), 20)}."
            )
        column = read_client_column(table.sheet, config)
    _check_same_copies(path, column, world)

    spellings = rank_spellings(column.count_spellings())
    keys = sorted(spellings, key=natural_order)
    check_client_count(len(keys))
    client_of_row = column.places_among(keys)
    return TableLayout(
        names=[spellings[key][0] for key in keys],
        owners=place(np.bincount(client_of_row), world.size),
        movable=True,
        rows=OneFile(table, client_of_row),
        notes=_client_spelling_notes(config.client, spellings),
    )


def _client_spelling_notes(column_name: str, spellings: dict[str, list[str]]) -> list[str]:
    """Return notes on how the clients' names are spelt. They quote cells, even in a private run."""
    return spelling_notes(column_name, spellings)


def _check_same_copies(path: Path, clients: CategoryColumn, world: World) -> None:
    """Raise an InputError if the ranks read different files. Every rank must call it.

    Where no checksum may be sent, they compare how many rows each client has.
    """
    if world.size == 1:
        return
    copies: list[Any]
    if world.aggregator.permits(FILE_CHECKSUM):
        copies = world.aggregator.collect(FILE_CHECKSUM, checksum(path))
    else:
        copies = world.aggregator.collect(ROWS_BY_CLIENT, sorted(clients.count_spellings().items()))
    if any(copy != copies[world.rank] for copy in copies):
        raise InputError(f"The hosts have different copies of {path}. Copy one to all.")


def _lay_out_folder(folder: Path, config: DataConfig, world: World) -> TableLayout:
    """Give each client's file to a rank that can see it. No file is opened yet."""
    if config.client:
        raise InputError(
            f"{folder} is a folder, in which each file is a client. Remove data.client "
            "(and list that column in data.ignore), or name one file."
        )
    placed = place_clients(folder, _list_client_files, "CSV, Parquet or Excel files", world)
    return TableLayout(
        names=placed.names,
        owners=placed.owners,
        movable=placed.movable,
        rows=FilePerClient(placed.paths, config),
        notes=[],
    )


def _list_client_files(folder: Path) -> list[ClientEntry]:
    """Return the tables in a folder, each as the client that its file is named after."""
    entries = []
    for path in visible_entries(folder):
        name = table_stem(path)
        if name:
            entries.append(ClientEntry(name=name, path=path, size=file_size(path)))
    return entries
