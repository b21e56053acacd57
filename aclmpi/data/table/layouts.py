"""Who a table's clients are and which rank reads each, for both ways of laying the data out.

Either one file has a column that names each row's client, and every rank opens that file; or a
folder has a file for each client, and a rank reads only its own. Of one large file, a rank parses
only its own clients' cells.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import SourceOverrides, check_client_count
from aclmpi.data.names import natural_order, value_key
from aclmpi.data.sources.folders import ClientEntry, file_size, place_clients, visible_entries
from aclmpi.data.table.categories import CategoryColumn
from aclmpi.data.table.client_rows import ClientRows
from aclmpi.data.table.columns import ParsedTable
from aclmpi.data.table.examples import read_client_column, read_examples
from aclmpi.data.table.files import table_stem
from aclmpi.data.table.parquet import find_parts
from aclmpi.data.table.shares import TableShare
from aclmpi.data.table.spellings import rank_spellings, spelling_notes
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.placement import place
from aclmpi.distributed.world import World
from aclmpi.errors import LONG_LISTING, InputError, listing
from aclmpi.storage.files import checksum

IS_FOLDER = Label("whether data.path is a folder of clients' files", Content.PUBLIC)
FILE_CHECKSUM = Label("the checksum of the table's file", Content.STATISTIC)
CLIENT_NAMES = Label("the names of the clients in the table's file", Content.PUBLIC)

# A smaller file is parsed whole, in under a second. A rank then borrows clients at no cost.
MIN_CELLS_FOR_SHARES = 2**21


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
    is_one_file: bool  # if so, every rank has all of it, as text
    notes: list[str]  # on the spelling of the clients' names; they quote cells


@dataclass(frozen=True)
class OneFile:
    """The rows of all clients, which every rank has as text."""

    table: ParsedTable
    client_of_row: np.ndarray
    in_shares: bool  # whether only the cells of the wanted clients are parsed

    def read(self, clients: np.ndarray) -> list[ClientRows]:
        is_wanted = np.isin(self.client_of_row, clients)
        rows = np.flatnonzero(is_wanted)
        held = ClientRows(
            table=self.table, client_of_row=self.client_of_row, client_numbers=clients, rows=rows
        )
        if not self.in_shares or is_wanted.all():
            return [held]
        table = TableShare(self.table, is_wanted)
        return [replace(held, table=table, rows=np.arange(len(rows)), share=rows)]


@dataclass(frozen=True)
class FilePerClient:
    """The files of the clients that this rank can see, which are opened only on request."""

    paths: dict[int, Path]
    read_table: Callable[[Path], ParsedTable]

    def read(self, clients: np.ndarray) -> list[ClientRows]:
        return [self._read_file(client) for client in clients]

    def _read_file(self, client: int) -> ClientRows:
        table = self.read_table(self.paths[client])
        row_count = table.sheet.row_count
        return ClientRows(
            table=table,
            client_of_row=np.full(row_count, client),
            client_numbers=np.array([client]),
            rows=np.arange(row_count),
        )


def find_layout(config: DataConfig, world: World, overrides: SourceOverrides) -> TableLayout:
    """Return the clients at `data.path`, and the rank that loads each. Every rank must call it."""
    path = config.path
    assert path is not None
    read_table = partial(
        read_examples, config=config, row_by_row=overrides.private, schema=overrides.schema
    )
    with world.agreement():
        is_folder = is_folder_of_clients(path, config)
    # A host that keeps no client need not have the folder.
    if any(world.aggregator.collect(IS_FOLDER, is_folder)):
        return _lay_out_folder(path, config, world, read_table=read_table)
    with world.agreement():
        table = read_table(path)
        clients = _read_clients(table)
    return _lay_out_file(table, clients, world, overrides)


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


def _read_clients(table: ParsedTable) -> CategoryColumn:
    """Return the column that names each row's client, which a single file must have."""
    sheet = table.sheet
    if table.config.client is None:
        raise InputError(
            f"Set data.client to the column of {sheet.path.name} that names each row's "
            f"client, one of: {listing(sheet.names.values(), LONG_LISTING)}."
        )
    if sheet.row_count == 0:
        raise InputError(f"{sheet.path} has no rows of data. Export it again.")
    return read_client_column(sheet, table.config)


def _lay_out_file(
    table: ParsedTable, column: CategoryColumn, world: World, overrides: SourceOverrides
) -> TableLayout:
    """Give the one file's clients to the ranks: by their sizes, or under privacy by name alone."""
    private = overrides.private
    spellings = rank_spellings(column.count_spellings())
    keys = sorted(spellings, key=natural_order)
    if private:
        names = _choose_public_names(keys, spellings, table.config)
    else:
        names = [spellings[key][0] for key in keys]
    _check_same_copies(table.sheet.path, names, world, private=private)
    check_client_count(len(keys))

    client_of_row = column.places_among(keys)
    loads = np.ones(len(keys), np.int64) if private else np.bincount(client_of_row)
    # Guarded rows are judged on the whole file, since the ranks may not pool what they see.
    is_large = table.sheet.row_count * len(table.sheet.columns) >= MIN_CELLS_FOR_SHARES
    in_shares = is_large and not overrides.guards_rows
    return TableLayout(
        names=names,
        owners=place(loads, world.size),
        movable=True,
        rows=OneFile(table, client_of_row, in_shares=in_shares),
        is_one_file=True,
        notes=spelling_notes(table.config.client or "", spellings),
    )


def _choose_public_names(
    keys: list[str], spellings: dict[str, list[str]], config: DataConfig
) -> list[str]:
    """Return the clients' names as `data.expect` spells them, or else as sorts first.

    The most frequent spelling would tell of the rows' numbers.
    """
    expected = {value_key(name, match_case=config.match_case): name for name in config.expect}
    return [expected.get(key) or min(spellings[key]) for key in keys]


def _check_same_copies(path: Path, names: list[str], world: World, *, private: bool) -> None:
    """Raise an InputError if the ranks read different files. Every rank must call it.

    A private run can compare only the clients' names.
    """
    if world.size == 1:
        return
    copies: list[Any]
    if private:
        copies = world.aggregator.collect(CLIENT_NAMES, names)
    else:
        copies = world.aggregator.collect(FILE_CHECKSUM, checksum(path))
    if any(copy != copies[world.rank] for copy in copies):
        raise InputError(f"The hosts have different copies of {path}. Copy one to all.")


def _lay_out_folder(
    folder: Path, config: DataConfig, world: World, *, read_table: Callable[[Path], ParsedTable]
) -> TableLayout:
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
        rows=FilePerClient(placed.paths, read_table),
        is_one_file=False,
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
