"""`data.subject`: the rows of one patient, say, stay on one side of every split.

Each subject gets a *split key* in [0, 1) from the seed and its name alone, so it falls on the same
side in every client and on every host. The lowest keys are for testing, the next for validation,
and the rest for training.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.names import column_key
from aclmpi.data.partitioning.holdout import validation_bound
from aclmpi.data.table.client_rows import ClientRows, SplitRows
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World

# A split key is a hash of its subject's name: whoever can guess a name can recognise its key.
RESERVED_SUBJECTS = Label("hashed names of the subjects kept for training", Content.PER_ROW)
TESTED_SUBJECTS = Label(
    "hashed names of the tested subjects", Content.PER_ROW, despite_privacy=True
)

# So many bytes of a hash fit a float64 exactly.
SPLIT_KEY_BYTES = 6


def draw_split_keys(held: ClientRows, config: DataConfig, seed: int) -> np.ndarray:
    """Return the split key of each row's subject. Raises an InputError if a row names none."""
    key = held.sheet.require_column(config.subject or "", "data.subject")
    subjects = held.table.categories(key)
    nameless = subjects.is_missing()[held.rows]
    if nameless.any():
        raise held.sheet.cell_error(
            key, held.rows[nameless.argmax()], ". Name a subject in every row."
        )
    split_key_of_code = np.array([_split_key(name, seed) for name in subjects.keys])
    return split_key_of_code[subjects.codes[held.rows]]


def _split_key(subject: str, seed: int) -> float:
    digest = hashlib.sha256(f"{seed} {subject}".encode()).digest()
    return int.from_bytes(digest[:SPLIT_KEY_BYTES]) / 256**SPLIT_KEY_BYTES


def row_shares(held: ClientRows, config: DataConfig) -> np.ndarray:
    """Return 1 / n for each row, where n counts its subject's rows in the whole file."""
    column = held.table.categories(column_key(config.subject or ""))
    subjects = column.places_among(sorted(set(column.keys)))
    rows_per_subject = np.bincount(subjects)
    return 1 / rows_per_subject[subjects[held.rows]]


def reserve_for_training(
    own_rows: Sequence[ClientRows], config: DataConfig, seed: int, world: World
) -> list[float]:
    """Return the split key of one subject of each client that would otherwise train on nothing.

    Such a subject must then train in every client that has it, so the ranks pool their lists,
    unless the run may not send them. Every rank must call it.
    """
    if not config.subject:
        return []
    own_reserved = []
    with world.agreement():
        for held in own_rows:
            clients, places = np.unique(held.clients, return_inverse=True)
            highest = np.zeros(len(clients))
            np.maximum.at(highest, places, draw_split_keys(held, config, seed))
            own_reserved += highest[highest < validation_bound(config)].tolist()
    if not world.aggregator.permits(RESERVED_SUBJECTS):
        return own_reserved
    by_rank = world.aggregator.collect(RESERVED_SUBJECTS, own_reserved)
    return [split_key for reserved in by_rank for split_key in reserved]


def check_subjects_on_one_side(
    own_rows: Sequence[SplitRows], config: DataConfig, world: World
) -> None:
    """Raise an InputError if `data.test_column` puts a subject on both sides, in any clients.

    Every rank must call it.
    """
    # Here the keys only stand for the names, so any seed will do.
    hashes = [draw_split_keys(held, config, seed=0) for held in own_rows]
    tested = _collect_tested_subjects(own_rows, hashes, world)
    with world.agreement():
        for held, subjects in zip(own_rows, hashes, strict=True):
            on_both_sides = held.is_training & np.isin(subjects, tested)
            if on_both_sides.any():
                raise held.sheet.cell_error(
                    column_key(config.subject or ""),
                    held.rows[on_both_sides.argmax()],
                    " in a training row, and a test row has it too. "
                    "Mark all its rows alike, or remove data.test_column.",
                )


def _collect_tested_subjects(
    own_rows: Sequence[SplitRows], hashes: list[np.ndarray], world: World
) -> np.ndarray:
    """Return the hashes of the subjects with a test row, on any rank. Private runs do so too."""
    own_tested = [
        np.unique(subjects[~held.is_training])
        for held, subjects in zip(own_rows, hashes, strict=True)
    ]
    by_rank = world.aggregator.collect(TESTED_SUBJECTS, np.concatenate([np.zeros(0), *own_tested]))
    return np.concatenate(by_rank)
