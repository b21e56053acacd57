"""The examples of all of a rank's clients in one array, and the digests that identify them."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from aclmpi.data.spool import Inputs, concatenate_inputs, in_blocks

DIGEST_BYTES = 8


class Examples(NamedTuple):
    """A rank's examples, client after client. A client's place in that order is its *slot*."""

    x: Inputs
    y: np.ndarray
    starts: np.ndarray  # the first row of each slot, and then the number of rows
    folds: np.ndarray  # of each training example; empty for test examples

    @property
    def sizes(self) -> np.ndarray:
        """The number of examples in each slot."""
        return np.diff(self.starts)

    def of(self, slot: int) -> tuple[Inputs, np.ndarray]:
        """Return the inputs and the targets of the client in this slot."""
        rows = slice(self.starts[slot], self.starts[slot + 1])
        return self.x[rows], self.y[rows]

    def followed_by(self, other: "Examples") -> "Examples":
        """Return these examples with another's clients in the slots after them."""
        inputs = [x for x in (self.x, other.x) if len(x)]  # an empty one may be of a wider type
        return Examples(
            x=concatenate_inputs(inputs or [self.x]),
            y=np.concatenate([self.y, other.y]),
            starts=np.concatenate([self.starts, self.starts[-1] + other.starts[1:]]),
            folds=np.concatenate([self.folds, other.folds]),
        )


def concatenate_examples(
    inputs: Sequence[Inputs],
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
        x=concatenate_inputs(filled_inputs),
        y=np.concatenate(filled_targets),
        starts=np.cumsum([0, *(len(y) for y in targets)]),
        folds=np.zeros(0, np.int8),
    )


def digest_arrays(*arrays: np.ndarray) -> bytes:
    """Return a short hash of the arrays' values, which does not depend on their types.

    A rank stores its clients in the widest type among them, so all are hashed as float32.
    """
    return _digest_blocks(block for array in arrays for block in in_blocks(array))


def _digest_blocks(blocks: Iterable[np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(np.ascontiguousarray(block, np.float32).data)
    return digest.digest()[:DIGEST_BYTES]


def digest_client(
    train: Examples, test: Examples, slot: int, *, input_count: int | None = None
) -> bytes:
    """Return the hash of one client's examples; of just their first `input_count` inputs if set."""
    parts: list[Iterable[np.ndarray]] = []
    for x, y in (train.of(slot), test.of(slot)):
        parts += [(block[:, :input_count] for block in in_blocks(x)), in_blocks(y)]
    return _digest_blocks(itertools.chain(*parts))
