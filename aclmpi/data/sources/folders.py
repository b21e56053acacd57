"""Sources with a file or a folder for each client, which not every host need have."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aclmpi.data.clients import check_client_count
from aclmpi.data.names import natural_order
from aclmpi.data.sources.reading import unreadable_file_error
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.placement import place
from aclmpi.distributed.world import World
from aclmpi.errors import InputError

# Hidden files and Office's lock files, and what desktops leave behind.
HIDDEN_PREFIXES = (".", "~$")
DESKTOP_LITTER = ("thumbs.db", "desktop.ini", "__macosx")

CLIENT_NAMES = Label("the names of the clients that a host has", Content.PUBLIC)
FOLDER_EXISTS = Label("whether a host has the data folder", Content.PUBLIC)
# A file's size in bytes depends on its values, and not just on how many there are.
FILE_SIZES = Label("each client's name and the size of its files", Content.STATISTIC)


@dataclass(frozen=True)
class ClientEntry:
    """A client's file or folder, as one rank sees it."""

    name: str
    path: Path
    size: int  # in any unit that all clients share, to balance the ranks and to compare copies


@dataclass(frozen=True, kw_only=True)
class ClientPlacement:
    """All the clients of a folder, and the rank that loads each."""

    names: list[str]  # in natural order; a client's number is its place here
    owners: np.ndarray  # the rank that loads each client
    movable: np.ndarray  # whether every rank sees each client
    mine: np.ndarray  # the numbers of the clients that this rank loads
    paths: dict[int, Path]  # by number, of the clients that this rank sees


def visible_entries(folder: Path) -> list[Path]:
    """Return a folder's entries in order, less hidden ones and those that desktops leave behind."""
    try:
        entries = sorted(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise unreadable_file_error(folder, error) from None
    return [entry for entry in entries if _is_visible(entry.name)]


def _is_visible(name: str) -> bool:
    return not name.startswith(HIDDEN_PREFIXES) and name.lower() not in DESKTOP_LITTER


def files_below(folder: Path, ancestors: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Yield the visible files at any depth, in order. Links are followed, but not back up."""
    real_path = os.path.realpath(folder)
    if real_path in ancestors:
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from files_below(entry, ancestors | {real_path})
        else:
            yield entry


def file_size(path: Path) -> int:
    """Return the size in bytes of a file, or of all the visible files below a folder."""
    try:
        if path.is_dir():
            return sum(file_size(file) for file in files_below(path))
        return path.stat().st_size
    except OSError as error:
        raise unreadable_file_error(path, error) from None


def place_clients(
    folder: Path, scan: Callable[[Path], list[ClientEntry]], expected: str, world: World
) -> ClientPlacement:
    """Find the clients on all hosts, and give each to one of the ranks that see it.

    `scan` lists the clients in this rank's copy of `folder`, and `expected` tells the user what it
    looks for. No file is opened. Every rank must call it.
    """
    with world.agreement():
        entries = _by_name(scan(folder))
    sizes_by_rank = _collect_sizes(entries, world)

    names = sorted(set().union(*sizes_by_rank), key=natural_order)
    if not names:
        exists = any(world.aggregator.collect(FOLDER_EXISTS, folder.exists()))
        problem = f"holds no {expected}" if exists else "does not exist"
        raise InputError(f"data.path {folder} {problem}. Name a folder with {expected}.")
    check_client_count(len(names))

    sizes = []
    ranks_by_client = []
    for name in names:
        ranks = [rank for rank, seen in enumerate(sizes_by_rank) if name in seen]
        sizes_of_copies = {sizes_by_rank[rank][name] for rank in ranks}
        if len(sizes_of_copies) > 1:
            raise InputError(
                f"The hosts have different copies of client '{name}' in {folder}. "
                "Copy the same one to each, or keep it on one host."
            )
        sizes.append(sizes_of_copies.pop())
        ranks_by_client.append(ranks)

    owners = place(sizes, world.size, ranks_by_client)
    return ClientPlacement(
        names=names,
        owners=owners,
        movable=np.array([len(ranks) == world.size for ranks in ranks_by_client]),
        mine=np.flatnonzero(owners == world.rank),
        paths={number: entries[name].path for number, name in enumerate(names) if name in entries},
    )


def _by_name(entries: list[ClientEntry]) -> dict[str, ClientEntry]:
    """Return the entries by their client's name, which no two may share."""
    by_name: dict[str, ClientEntry] = {}
    for entry in entries:
        if entry.name in by_name:
            other = by_name[entry.name]
            raise InputError(
                f"{other.path} and {entry.path} are both client '{entry.name}'. Keep one."
            )
        by_name[entry.name] = entry
    return by_name


def _collect_sizes(entries: dict[str, ClientEntry], world: World) -> list[dict[str, int]]:
    """Return, for each rank, the size of each client that it sees; 1 if sizes may not be sent."""
    if not world.aggregator.permits(FILE_SIZES):
        return world.aggregator.collect(CLIENT_NAMES, dict.fromkeys(entries, 1))
    sizes = {name: entry.size for name, entry in entries.items()}
    return world.aggregator.collect(FILE_SIZES, sizes)
