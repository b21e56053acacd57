"""The folds of a client's training examples, of which a model may hold some out."""

import numpy as np

from aclmpi.data.clients import in_order

FOLDS = 8
# The fold number of examples that every model trains on.
NEVER_HELD = FOLDS
MAX_HELD = 2

Held = tuple[int, ...]  # at most MAX_HELD folds


def dealt_to_folds(
    y: np.ndarray, split_keys: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Evenly over the targets, or else by subject. No model is left without the client."""
    folds = np.empty(len(y), np.int8)
    if split_keys is None:
        folds[in_order(y, rng)] = (np.arange(len(y)) + rng.integers(FOLDS)) % FOLDS
    else:
        folds[:] = (split_keys * 2**40).astype(np.int64) % FOLDS
    if len(np.unique(folds)) <= MAX_HELD:
        folds[folds == folds[0]] = NEVER_HELD
    return folds
