"""The examples of all of a rank's clients in one array, and the digests that identify them."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

DIGEST_BYTES = 8
# Rows that are converted and hashed at a time.
DIGEST_BLOCK_ROWS = 1024


class Examples(NamedTuple):
    """A rank's examples, client after client. A client's place in that order is its *slot*."""

    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray  # the first row of each slot, and then the number of rows
    folds: np.ndarray  # of each training example; empty for test examples

    @property
    def sizes(self) -> np.ndarray:
        """The number of examples in each slot."""
        return np.diff(self.starts)

    def of(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and the targets of the client in this slot."""
        rows = slice(self.starts[slot], self.starts[slot + 1])
        return self.x[rows], self.y[rows]

    def followed_by(self, other: "Examples") -> "Examples":
        """Return these examples with another's clients in the slots after them."""
        inputs = [x for x in (self.x, other.x) if len(x)]  # an empty one may be of a wider type
        return Examples(
            x=np.concatenate(inputs or [self.x]),
            y=np.concatenate([self.y, other.y]),
            starts=np.concatenate([self.starts, self.starts[-1] + other.starts[1:]]),
            folds=np.concatenate([self.folds, other.folds]),
        )


def concatenate_examples(
    inputs: Sequence[np.ndarray],
    targets: Sequence[np.ndarray],
    *,
    input_shape: tuple[int, ...],
    target_shape: tuple[int, ...],
) -> Examples:
    """Return some clients' inputs and targets as `Examples` without folds.

    The shapes are those of one example, and serve a rank that has none. Empty arrays are left
    out, since they may be of a wider type than the others.
    """
    filled_inputs = [x for x in inputs if len(x)] or [np.zeros((0, *input_shape), np.float32)]
    filled_targets = [y for y in targets if len(y)] or [np.zeros((0, *target_shape))]
    return Examples(
        x=np.concatenate(filled_inputs),
        y=np.concatenate(filled_targets),
        starts=np.cumsum([0, *(len(y) for y in targets)]),
        folds=np.zeros(0, np.int8),
    )


def digest_arrays(*arrays: np.ndarray) -> bytes:
    """Return a short hash of the arrays' values, which does not depend on their types.

    A rank stores its clients in the widest type among them, so all are hashed as float32.
    """
    digest = hashlib.sha256()
    for array in arrays:
        for start in range(0, len(array), DIGEST_BLOCK_ROWS):
            block = array[start : start + DIGEST_BLOCK_ROWS]
            digest.update(block.astype(np.float32).tobytes())
    return digest.digest()[:DIGEST_BYTES]


def digest_client(
    train: Examples, test: Examples, slot: int, *, input_count: int | None = None
) -> bytes:
    """Return the hash of one client's examples; of just their first `input_count` inputs if set."""
    x_train, y_train = train.of(slot)
    x_test, y_test = test.of(slot)
    return digest_arrays(x_train[:, :input_count], y_train, x_test[:, :input_count], y_test)
