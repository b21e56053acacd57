"""`data.subject`: the rows of one patient, say, stay on one side of every split.

Each subject gets a *split key* in [0, 1) from the seed and its name alone, so it falls on the same
side in every client and on every host. The lowest keys are for testing, the next for validation,
and the rest for training. A private run takes the key from its host's secret.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from aclmpi.data.names import column_key
from aclmpi.data.partitioning.cross_validation import ClientFold, Fold
from aclmpi.data.partitioning.holdout import validation_bound
from aclmpi.data.partitioning.secret_split import SplitSecret
from aclmpi.data.table.client_rows import ClientRows, SplitRows
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World

# A split key is a hash of its subject's name: whoever can guess a name can recognise its key.
RESERVED_SUBJECTS = Label("hashed names of the subjects kept for training", Content.PER_ROW)
TESTED_SUBJECTS = Label("hashed names of the tested subjects", Content.PER_ROW)

# So many bytes of a hash fit a float64 exactly.
SPLIT_KEY_BYTES = 6


def draw_split_keys(held: ClientRows, seed: int, secret: SplitSecret | None = None) -> np.ndarray:
    """Return the split key of each row's subject. Raises an InputError if a row names none.

    With a `secret`, it is the subject's secret coin, which no one else can work out.
    """
    key = held.sheet.require_column(held.table.config.subject or "", "data.subject")
    subjects = held.table.categories(key)
    nameless = subjects.is_missing()[held.rows]
    if nameless.any():
        raise held.sheet.cell_error(
            key, held.rows[nameless.argmax()], ". Name a subject in every row."
        )
    if secret:
        # The coin names no client, so that a subject has the same side in all of them.
        by_code = [secret.coin("", name.encode()) for name in subjects.keys]
    else:
        by_code = [_split_key(name, seed) for name in subjects.keys]
    return np.array(by_code)[subjects.codes[held.rows]]


def _split_key(subject: str, seed: int) -> float:
    digest = hashlib.sha256(f"{seed} {subject}".encode()).digest()
    return int.from_bytes(digest[:SPLIT_KEY_BYTES]) / 256**SPLIT_KEY_BYTES


def row_shares(held: ClientRows) -> np.ndarray:
    """Return 1 / n for each row, where n counts its subject's rows in the whole file."""
    column = held.table.whole.categories(column_key(held.table.config.subject or ""))
    subjects = column.number_categories()
    rows_per_subject = np.bincount(subjects)
    return 1 / rows_per_subject[subjects[held.rows_in_file]]


def find_reserved_subjects(held: ClientRows, seed: int) -> list[float]:
    """Return the split key of one subject of each client that would otherwise train on nothing."""
    clients, places = np.unique(held.clients, return_inverse=True)
    highest = np.zeros(len(clients))
    np.maximum.at(highest, places, draw_split_keys(held, seed))
    return highest[highest < validation_bound(held.table.config)].tolist()


def collect_reserved_subjects(
    own_rows: Sequence[ClientRows], seed: int, world: World
) -> list[float]:
    """Return all ranks' reserved subjects, which must train in every client that has them.

    It is not for guarded rows. Every rank must call it.
    """
    own_reserved = []
    with world.agreement():
        for held in own_rows:
            own_reserved += find_reserved_subjects(held, seed)
    by_rank = world.aggregator.collect(RESERVED_SUBJECTS, own_reserved)
    return [split_key for reserved in by_rank for split_key in reserved]


def tested_subjects(split_rows: Sequence[SplitRows]) -> np.ndarray:
    """Return the split keys of the subjects that have a test row among these rows."""
    tested = [np.zeros(0)]
    for held in split_rows:
        assert held.split_keys is not None
        tested.append(held.split_keys[~held.is_training])
    return np.unique(np.concatenate(tested))


def collect_tested_subjects(own_rows: Sequence[SplitRows], world: World) -> np.ndarray:
    """Return all ranks' `tested_subjects`. It is not for guarded rows. Every rank must call it."""
    return np.concatenate(world.aggregator.collect(TESTED_SUBJECTS, tested_subjects(own_rows)))


def check_none_tested(held: SplitRows, tested: np.ndarray) -> None:
    """Raise an InputError if a training row's subject has one of the `tested` split keys."""
    assert held.split_keys is not None
    on_both_sides = held.is_training & np.isin(held.split_keys, tested)
    if on_both_sides.any():
        raise held.sheet.cell_error(
            column_key(held.table.config.subject or ""),
            held.rows[on_both_sides.argmax()],
            " in a training row, and a test row has it too. "
            "Mark all its rows alike, or remove data.test_column.",
        )


def with_held_out_subjects(
    fold: Fold, own_rows: Sequence[ClientRows], world: World, *, seed: int, one_file: bool
) -> Fold:
    """Return the fold with the subjects of any whole clients that it holds out.

    Where each client has a file and no subject's hash may be sent, they stay unknown. Every rank
    must call it.
    """
    if not isinstance(fold, ClientFold) or not fold.clients:
        return fold
    if one_file:
        own_rows = [held.whole_file() for held in own_rows]
    elif not world.aggregator.permits(TESTED_SUBJECTS):
        return fold

    subjects: set[float] = set()
    for held in own_rows:
        is_held_out = np.isin(held.clients, list(fold.clients))
        subjects.update(draw_split_keys(held, seed)[is_held_out].tolist())
    if not one_file:
        subjects = subjects.union(*world.aggregator.collect(TESTED_SUBJECTS, subjects))
    return replace(fold, subjects=tuple(sorted(subjects)))
