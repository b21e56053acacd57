"""Sources with a file or a folder for each client, which not every host need have."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aclmpi.data.clients import check_client_count
from aclmpi.data.names import natural_order
from aclmpi.distributed.placement import place
from aclmpi.distributed.world import World
from aclmpi.errors import InputError


class Entry(NamedTuple):
    name: str
    path: Path
    size: int


class Listing(NamedTuple):
    names: list[str]
    owners: np.ndarray
    movable: np.ndarray  # whether every rank sees each client
    mine: np.ndarray
    paths: dict[int, Path]  # of the clients that this rank sees


def visible(folder: Path) -> list[Path]:
    """A folder's entries, less hidden ones and those that desktops leave behind."""
    litter = ("thumbs.db", "desktop.ini", "__macosx")
    try:
        entries = sorted(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    return [
        e for e in entries if not e.name.startswith((".", "~$")) and e.name.lower() not in litter
    ]


def files_below(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    real = os.path.realpath(folder)
    for entry in visible(folder) if real not in above else ():  # a link may point back up
        yield from files_below(entry, above | {real}) if entry.is_dir() else [entry]


def file_size(path: Path) -> int:
    try:
        return sum(map(file_size, files_below(path))) if path.is_dir() else path.stat().st_size
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def share_out(
    folder: Path, scan: Callable[[Path], list[Entry]], expected: str, world: World
) -> Listing:
    """Collective: the clients, and a rank for each among those that see it. Opens no file."""
    with world.agreement():
        here: dict[str, Entry] = {}
        for entry in scan(folder):
            if (other := here.setdefault(entry.name, entry)) is not entry:
                raise InputError(
                    f"{other.path} and {entry.path} are both client '{entry.name}'. Keep one."
                )
    # A file's size in bytes depends on its values.
    sizes = {name: 1 if world.sealed else entry.size for name, entry in here.items()}
    seen = world.public.allgather(sizes)
    names = sorted(set().union(*seen), key=natural_order)
    if not names:
        problem = (
            f"holds no {expected}"
            if any(world.public.allgather(folder.exists()))
            else "does not exist"
        )
        raise InputError(f"data.path {folder} {problem}. Name a folder with {expected}.")
    check_client_count(len(names))
    allowed = [[rank for rank, sizes in enumerate(seen) if name in sizes] for name in names]
    for name, ranks in zip(names, allowed, strict=True):
        if len({seen[rank][name] for rank in ranks}) > 1:
            raise InputError(
                f"The hosts have different copies of client '{name}' in {folder}. "
                "Copy the same one to each, or keep it on one host."
            )
    loads = [seen[ranks[0]][name] for name, ranks in zip(names, allowed, strict=True)]
    owners = place(loads, world.size, allowed)
    movable = np.array([len(ranks) == world.size for ranks in allowed])
    paths = {number: here[name].path for number, name in enumerate(names) if name in here}
    return Listing(names, owners, movable, np.flatnonzero(owners == world.rank), paths)
