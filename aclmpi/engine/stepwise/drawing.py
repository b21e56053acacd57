"""Which client each example of a batch comes from, and what its loss weighs.

A model's `feeders` are the clients that it trains on, and `alpha` their weights, which sum to 1.
"""

import numpy as np

from aclmpi.engine.arithmetic import ceil_div


def sampled_batches(
    feeders: np.ndarray, alpha: np.ndarray, *, batch: int, steps: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the client and the loss weight of each example, both (steps, batch).

    A batch is an evenly spaced comb, randomly offset, over the clients' cumulative weights.
    Client j then has α_j of it on average, and always within one example of that.
    """
    comb = (rng.random((steps, 1)) + np.arange(batch)) / batch
    return feeders[feeders_at(alpha, comb)], np.full((steps, batch), 1 / batch)


def exact_batch(
    feeders: np.ndarray, alpha: np.ndarray, batch: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the client and the loss weight of each example of a batch that has every client.

    Each client gives an equal part of it, scaled by its α_j.
    """
    each = ceil_div(batch, len(feeders))
    return np.repeat(feeders, each), np.repeat(alpha / each, each)


def feeders_at(alpha: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the place among the feeders of the one whose cumulative weight covers each point."""
    places = np.searchsorted(np.cumsum(alpha), points, side="right")
    return places.clip(max=len(alpha) - 1)
