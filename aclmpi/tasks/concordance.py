"""Harrell's concordance with each example's influence on it, in n log² n steps."""

import numpy as np

from aclmpi.tasks.metrics import Estimate


def concordance(times: np.ndarray, events: np.ndarray, risks: np.ndarray) -> Estimate | None:
    """Of the pairs in which one had the event first, the share where that one had the higher
    risk. Equal risks count half. Follow-up that ends at the time of an event outlasted it."""
    happened = events > 0
    order = 2 * np.unique(times, return_inverse=True)[1] + ~happened
    ranks = np.unique(risks, return_inverse=True)[1]
    everyone = np.ones(len(times), bool)
    as_first = _pairs(order.max() - order, ranks, everyone) * happened
    as_second = _pairs(order, ranks.max() - ranks, happened)
    right, pairs = as_first + as_second
    if not pairs.any():
        return None
    value = float(right.sum() / pairs.sum())
    return Estimate(value, 2 * (right - value * pairs) / pairs.mean())


def _pairs(order: np.ndarray, ranks: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """For each example, of the `counted` ones of a lower order: those of a lower rank, with ties
    as half; and all. Each bit of an order stands for one block of the orders below it."""
    found, span = np.zeros((2, len(order))), int(ranks.max()) + 1
    for bit in range(int(order.max()).bit_length()):
        keys = np.sort((order[counted] >> bit) * span + ranks[counted])
        block = ((order >> bit) - 1) * span
        first, below, through, last = (
            np.searchsorted(keys, block + reach) for reach in (0, ranks, ranks + 1, span)
        )
        found += np.array([(below + through) / 2 - first, last - first]) * (order >> bit & 1)
    return found
