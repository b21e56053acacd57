"""Choosing which of a client's examples are held out, for testing or for validation."""

import zlib

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.seeding import stream

# The share of a client's training examples that `data.evaluate: validation` scores.
VALIDATION_SHARE = 0.2


def choose_test_examples(y: np.ndarray, client_key: str, *, share: float, seed: int) -> np.ndarray:
    """Return a mask of a client's test examples: `share` of them, rounded down, stratified.

    The random stream is keyed by the client's name, so other clients may come and go without
    changing this one's split. One more row moves many others, so private runs use
    `secret_split.py` instead.
    """
    rng = stream(seed, "test split", zlib.crc32(client_key.encode(errors="replace")))
    return _spread_evenly(order_by_target(y, rng), share, rng)


def choose_validation_examples(y: np.ndarray, client: int, *, seed: int) -> np.ndarray:
    """Return a mask of a client's validation examples, stratified by the targets `y`."""
    rng = stream(seed, "validation", client)
    return _spread_evenly(order_by_target(y, rng), VALIDATION_SHARE, rng)


def validation_bound(config: DataConfig) -> float:
    """Return the split key below which a subject is held out, for testing or for validation."""
    test_share = 0 if config.test_column else config.test_share
    return test_share + VALIDATION_SHARE * (1 - test_share)


def order_by_target(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the indices that sort the examples by target, at random among equal targets.

    Targets with several columns, such as time and event, are sorted by the last column first.
    """
    shuffled = rng.permutation(len(y))
    columns = np.atleast_2d(y[shuffled].T)
    return shuffled[np.lexsort(columns)]


def _spread_evenly(order: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of `share` of the examples, at even steps along `order` from a random start."""
    total = len(order)
    count = int(total * share + 1e-9)  # 0.29 * 100 is just under 29
    steps = np.arange(count) + rng.random()
    positions = (steps * total / max(count, 1)).astype(int)
    chosen = np.zeros(total, bool)
    chosen[order[positions]] = True
    return chosen
