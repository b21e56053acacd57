"""A partition of the clients, and the weights that its groups train with."""

from typing import Any, NamedTuple

import numpy as np

from aclmpi.planning.statistics.summaries import sum_by


class Grouping(NamedTuple):
    groups: np.ndarray  # each client's group
    bad: np.ndarray  # whether each client is bad, in the paper's sense
    details: dict[str, Any]
    notes: list[str]


def mean_weights(
    weights: np.ndarray, groups: np.ndarray, bad: np.ndarray | None = None
) -> np.ndarray:
    """(groups, clients): the mean α* of each group's good members, or of all if none is good."""
    count = int(groups.max()) + 1
    if bad is not None:
        ignored = bad & (np.bincount(groups[~bad], minlength=count) > 0)[groups]
        groups = np.where(ignored, count, groups)
    sums = sum_by(groups, weights, count + 1)[:count].astype(np.float64)
    return sums / sums.sum(1, keepdims=True)
