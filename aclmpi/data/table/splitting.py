"""Which of a table's rows are for training, and which for testing.

The first of these that applies decides: a fold of a cross-validation; the column that
`data.test_column` names; each row's subject (see subjects.py); under privacy, each row's own secret
coin; or a draw within each client.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aclmpi.config import DataConfig
from aclmpi.data.names import value_key
from aclmpi.data.partitioning.cross_validation import Fold
from aclmpi.data.partitioning.holdout import choose_test_examples
from aclmpi.data.partitioning.secret_split import SplitSecret, load_split_secret
from aclmpi.data.table.categories import UNLISTED
from aclmpi.data.table.client_rows import ClientRows, SplitRows
from aclmpi.data.table.outcomes import TableOutcome
from aclmpi.data.table.protection import Protection
from aclmpi.data.table.sheets import Sheet
from aclmpi.data.table.subjects import (
    check_none_tested,
    collect_reserved_subjects,
    collect_tested_subjects,
    draw_split_keys,
    find_reserved_subjects,
    tested_subjects,
)
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.seeding import stream

HAS_TRAINING_ROWS = Label("whether a rank has any training row", Content.SIZES)

TRAIN_WORDS = ("train", "training", "false", "no", "0")
TEST_WORDS = ("test", "testing", "true", "yes", "1")
# Where clients are too small to be split, rows are drawn one by one, if that gives about so many.
MIN_DRAWN_ROWS = 10


@dataclass(frozen=True, kw_only=True)
class RowSplitter:
    """Splits any clients' rows, the same way on whichever rank. It sends nothing."""

    config: DataConfig
    seed: int
    outcome: TableOutcome
    client_names: list[str]
    protection: Protection = Protection.NONE
    # The split keys of all ranks' subjects that must train. Guarded rows have no such list.
    reserved_subjects: list[float] = field(default_factory=list)
    secret: SplitSecret | None = None  # by which a private run draws, unless the split is given
    fold: Fold | None = None

    def split(self, held: ClientRows) -> SplitRows:
        """Return the rows with their targets, each marked as for training or for testing."""
        targets = self.outcome.read_targets(held.table)[held.rows]
        split_keys = None
        if self.config.subject:
            split_keys = self._subject_split_keys(held)

        if self.fold:
            is_training = _outside_fold(self.fold, held, self.client_names, targets, split_keys)
        elif self.config.test_column:
            is_training = self._read_marks(held, self.config.test_column)
        elif split_keys is not None:
            is_training = split_keys >= self.config.test_share
        elif self.secret:
            is_training = self._toss_coins(held, self.secret) >= self.config.test_share
        else:
            is_training = self._draw_within_clients(held, targets)
        return SplitRows(
            table=held.table,
            client_of_row=held.client_of_row,
            client_numbers=held.client_numbers,
            rows=held.rows,
            share=held.share,
            targets=targets,
            is_training=is_training,
            split_keys=split_keys,
        )

    def _subject_split_keys(self, held: ClientRows) -> np.ndarray:
        """Return each row's split key. A reserved subject's is raised past every bound.

        A private run reserves none, since that would let one subject move another.
        """
        split_keys = draw_split_keys(held, self.seed, self.secret)
        reserved = self.reserved_subjects
        if self.protection is Protection.DISCLOSURE:
            reserved = find_reserved_subjects(held.whole_file(), self.seed)
        return np.where(np.isin(split_keys, reserved), split_keys + 1, split_keys)

    def _toss_coins(self, held: ClientRows, secret: SplitSecret) -> np.ndarray:
        """Return each row's secret coin, which follows from its cells and not from its place."""
        contents = _row_contents(held.sheet, held.rows)
        coins = np.zeros(len(held.rows))
        for client, places in held.places_by_client():
            client_key = value_key(self.client_names[client])
            coins[places] = secret.coins(client_key, contents.take(places).to_pylist())
        return coins

    def _read_marks(self, held: ClientRows, column_name: str) -> np.ndarray:
        """Return whether the user's column marks each row as for training."""
        key = held.sheet.require_column(column_name, "data.test_column")
        places = held.table.keywords(key).places_among([*TRAIN_WORDS, *TEST_WORDS])[held.rows]
        unmarked = places == UNLISTED
        if unmarked.any():
            raise held.sheet.cell_error(key, held.rows[unmarked.argmax()], ". Write train or test.")

        return places < len(TRAIN_WORDS)

    def _draw_within_clients(self, held: ClientRows, targets: np.ndarray) -> np.ndarray:
        """Return whether each row is for training, with `data.test_share` of each client's not.

        The draw goes by the seed and by the rows' places in their client, so one more row can
        move others to the other side. It is not for private runs.
        """
        if self._has_only_tiny_clients(held):
            draws = stream(self.seed, "test split of rows").random(len(held.client_of_row))
            return draws[held.rows_in_file] >= self.config.test_share

        is_training = np.ones(len(held.rows), bool)
        for client, places in held.places_by_client():
            is_tested = choose_test_examples(
                targets[places],
                value_key(self.client_names[client]),
                share=self.config.test_share,
                seed=self.seed,
            )
            is_training[places] = ~is_tested
        return is_training

    def _has_only_tiny_clients(self, held: ClientRows) -> bool:
        """Return whether a file has many clients, of which none has a whole test row to give."""
        sizes = np.bincount(held.client_of_row)
        share = self.config.test_share
        return bool(np.count_nonzero(sizes) * share >= MIN_DRAWN_ROWS and sizes.max() * share < 1)


def _outside_fold(
    fold: Fold,
    held: ClientRows,
    names: list[str],
    targets: np.ndarray,
    split_keys: np.ndarray | None,
) -> np.ndarray:
    """Return whether the fold's model may see each row. `names` are those of all clients."""
    is_held_out = np.zeros(len(held.rows), bool)
    for client, places in held.places_by_client():
        own_keys = None if split_keys is None else split_keys[places]
        is_held_out[places] = fold.holds_out(client, names[client], targets[places], own_keys)
    return ~is_held_out


def _row_contents(sheet: Sheet, rows: np.ndarray) -> pa.Array:
    """Return bytes for each row that are equal only if all the cells that are read are equal."""
    pieces = []
    for _, column in sorted(sheet.columns.items()):
        cells = column.take(rows)
        pieces += [pc.binary_length(cells).cast(pa.large_string()), cells]
    separator = pa.scalar(" ", pa.large_string())
    return pc.binary_join_element_wise(*pieces, separator).cast(pa.large_binary())


def _check_some_train(split_rows: Sequence[SplitRows], column: str, world: World) -> None:
    """Refuse a column that leaves no row to train on. Every rank must call it."""
    trains_here = any(held.is_training.any() for held in split_rows)
    if not any(world.aggregator.collect(HAS_TRAINING_ROWS, trains_here)):
        raise InputError(f"Column '{column}' marks every row as test. Mark some as train.")


def prepare_splitter(
    splitter: RowSplitter, own_rows: Sequence[ClientRows], world: World
) -> RowSplitter:
    """Return the splitter with its secret or its reserved subjects. Every rank must call it."""
    config = splitter.config
    if splitter.protection.is_private and not config.test_column:
        with world.agreement():
            return replace(splitter, secret=load_split_secret(splitter.seed))
    if config.subject and not splitter.protection.guards_rows:
        reserved = collect_reserved_subjects(own_rows, splitter.seed, world)
        return replace(splitter, reserved_subjects=reserved)
    return splitter


def split_own_rows(
    splitter: RowSplitter, own_rows: Sequence[ClientRows], world: World
) -> list[SplitRows]:
    """Return this rank's rows, split. Every rank must call it.

    Raises an InputError if `data.test_column` puts a subject on both sides: in any files, or where
    the rows are guarded and no subject's hash may be sent, within one file.
    """
    with world.agreement():
        split_rows = [splitter.split(held) for held in own_rows]
    if splitter.config.test_column and not splitter.protection.is_private:
        _check_some_train(split_rows, splitter.config.test_column, world)
    if not (splitter.config.subject and splitter.config.test_column):
        return split_rows

    if splitter.protection.guards_rows:
        with world.agreement():
            for held in own_rows:
                whole = splitter.split(held.whole_file())
                check_none_tested(whole, tested_subjects([whole]))
    else:
        tested = collect_tested_subjects(split_rows, world)
        with world.agreement():
            for held in split_rows:
                check_none_tested(held, tested)
    return split_rows
