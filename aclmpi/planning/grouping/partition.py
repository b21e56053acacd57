"""A partition of the clients into groups, and the weights that the groups train with."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aclmpi.planning.statistics.summaries import sum_by


@dataclass(frozen=True, kw_only=True)
class Grouping:
    """The groups that an algorithm found, with what it has to say about them."""

    groups: np.ndarray  # each client's group, from 0
    bad: np.ndarray  # whether each client is "bad": too unlike its group for the paper's bound
    details: dict[str, Any]  # figures to store with the plan
    notes: list[str] = field(default_factory=list)  # sentences for the user


def renumber_groups(groups: np.ndarray) -> np.ndarray:
    """Return the same partition, with its groups numbered from 0 in order of their first member."""
    _, first_members, places = np.unique(groups, return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(first_members))
    return ranks[places]


def count_groups(groups: np.ndarray) -> int:
    """Return the number of groups in a partition that is numbered from 0."""
    return int(groups.max()) + 1


def mean_weights(
    weights: np.ndarray, groups: np.ndarray, bad: np.ndarray | None = None
) -> np.ndarray:
    """Return each group's mix of the clients' data, as an array of shape (groups, clients).

    It is the mean α* of the group's good members (Algorithm 1, line 5; Algorithm 2, line 4), or
    of all its members if none is good.
    """
    count = count_groups(groups)
    if bad is not None:
        has_good_member = np.bincount(groups[~bad], minlength=count) > 0
        ignored = bad & has_good_member[groups]
        groups = np.where(ignored, count, groups)  # into a spare group, which is dropped below
    sums = sum_by(groups, weights, count + 1)[:count].astype(np.float64)
    return sums / sums.sum(axis=1, keepdims=True)
