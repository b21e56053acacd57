"""Which of a table's rows are for training, and which for testing.

The first of these that applies decides: the column that `data.test_column` names; each row's
subject (see subjects.py); or a draw within each client.
"""

from dataclasses import dataclass

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.names import value_key
from aclmpi.data.partitioning.holdout import choose_test_examples
from aclmpi.data.table.categories import UNLISTED
from aclmpi.data.table.client_rows import ClientRows, SplitRows
from aclmpi.data.table.outcomes import TableOutcome
from aclmpi.data.table.subjects import draw_split_keys
from aclmpi.errors import InputError

TRAIN_WORDS = ("train", "training", "false", "no", "0")
TEST_WORDS = ("test", "testing", "true", "yes", "1")


@dataclass(frozen=True, kw_only=True)
class RowSplitter:
    """Splits any clients' rows, the same way on whichever rank. It sends nothing."""

    config: DataConfig
    seed: int
    outcome: TableOutcome
    client_names: list[str]
    reserved_subjects: list[float]  # the split keys of the subjects that must train
    private: bool  # if so, the draw does not look at the targets

    def split(self, held: ClientRows) -> SplitRows:
        """Return the rows with their targets, each marked as for training or for testing."""
        targets = self.outcome.read_targets(held.table)[held.rows]
        split_keys = None
        if self.config.subject:
            split_keys = self._subject_split_keys(held)

        if self.config.test_column:
            is_training = self._read_marks(held, self.config.test_column)
        elif split_keys is not None:
            is_training = split_keys >= self.config.test_share
        else:
            is_training = self._draw_within_clients(held, targets)
        return SplitRows(
            table=held.table,
            rows=held.rows,
            clients=held.clients,
            targets=targets,
            is_training=is_training,
            split_keys=split_keys,
        )

    def _subject_split_keys(self, held: ClientRows) -> np.ndarray:
        """Return each row's split key. A reserved subject's is raised past every bound."""
        split_keys = draw_split_keys(held, self.config, self.seed)
        is_reserved = np.isin(split_keys, self.reserved_subjects)
        return np.where(is_reserved, split_keys + 1, split_keys)

    def _read_marks(self, held: ClientRows, column_name: str) -> np.ndarray:
        """Return whether the user's column marks each row as for training."""
        key = held.sheet.require_column(column_name, "data.test_column")
        places = held.table.keywords(key).places_among([*TRAIN_WORDS, *TEST_WORDS])[held.rows]
        unmarked = places == UNLISTED
        if unmarked.any():
            raise held.sheet.cell_error(key, held.rows[unmarked.argmax()], ". Write train or test.")

        is_training = places < len(TRAIN_WORDS)
        untrained = np.setdiff1d(held.clients, held.clients[is_training])
        if len(untrained) > 0:
            raise InputError(
                f"{held.sheet.path}: every row of client '{self.client_names[untrained[0]]}' is "
                "marked as test. Mark some as train; or leave it out, and add it later with "
                "'aclmpi join'."
            )
        return is_training

    def _draw_within_clients(self, held: ClientRows, targets: np.ndarray) -> np.ndarray:
        """Return whether each row is for training, with `data.test_share` of each client's not.

        The draw goes by the public seed and by the rows' places in their client, so one more row
        can move others to the other side.
        """
        is_training = np.ones(len(held.rows), bool)
        for client, places in held.places_by_client():
            is_tested = choose_test_examples(
                targets[places],
                value_key(self.client_names[client]),
                share=self.config.test_share,
                seed=self.seed,
                private=self.private,
            )
            is_training[places] = ~is_tested
        return is_training
