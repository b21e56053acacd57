"""`data.subject`: rows of one patient, say, stay on one side of every split.

Each subject gets a lot in [0, 1) from the seed and its name alone, so it falls on the same side in
every client and on every host. The lowest lots are for testing, and the next for validation.
"""

import hashlib

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import validation_bound
from aclmpi.data.names import column_key
from aclmpi.data.table.cells import words
from aclmpi.data.table.features import Share
from aclmpi.distributed.world import World


def split_keys(share: Share, config: DataConfig, seed: int) -> np.ndarray:
    """Of each of the share's rows."""
    sheet, rows = share[0].sheet, share[1]
    key = sheet.require(config.subject or "", "data.subject")
    column = words(sheet.columns[key], config)
    if (nameless := column.numbered([""])[rows] == 0).any():
        raise sheet.fault(key, rows[nameless.argmax()], ". Name a subject in every row.")
    digests = (hashlib.sha256(f"{seed} {name}".encode()).digest() for name in column.keys)
    return np.array([int.from_bytes(d[:6]) / 2**48 for d in digests])[column.codes[rows]]


def row_shares(share: Share, config: DataConfig) -> np.ndarray:
    """Of each of the share's rows, among all that its subject has in that file."""
    column = words(share[0].sheet.columns[column_key(config.subject or "")], config)
    subjects = column.numbered(sorted(set(column.keys)))
    return 1 / np.bincount(subjects)[subjects[share[1]]]


def needed_for_training(
    shares: list[Share], config: DataConfig, seed: int, world: World
) -> list[float]:
    """Collective: the lot of one subject of each client that would otherwise train on nothing."""
    needed = []
    with world.agreement():
        for share in shares:
            numbers, places = np.unique(share[2], return_inverse=True)
            highest = np.zeros(len(numbers))
            np.maximum.at(highest, places, split_keys(share, config, seed))
            needed += highest[highest < validation_bound(config)].tolist()
    return needed if world.sealed else [lot for own in world.allgather(needed) for lot in own]


def check_sides(
    shares: list[Share], tests: list[np.ndarray], config: DataConfig, world: World
) -> None:
    """Collective: refuse a `data.test_column` that puts a subject on both sides."""
    drawn = [split_keys(share, config, 0) for share in shares]
    own = [np.unique(found[test]) for found, test in zip(drawn, tests, strict=True)]
    tested = np.concatenate(
        [np.zeros(0), *(part for parts in world.public.allgather(own) for part in parts)]
    )
    with world.agreement():
        for (table, rows, _), found, test in zip(shares, drawn, tests, strict=True):
            if (both := np.isin(found, tested) & ~test).any():
                key = table.sheet.require(config.subject or "", "data.subject")
                raise table.sheet.fault(
                    key,
                    rows[both.argmax()],
                    " in a training row, and a test "
                    "row has it too. Mark all its rows alike, or remove data.test_column.",
                )
