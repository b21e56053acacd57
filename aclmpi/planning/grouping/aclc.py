"""ACLC (Ding & Wang, Algorithm 2): groups by clustering the rows of α*."""

import numpy as np

from aclmpi.planning.grouping.modularity import numbered
from aclmpi.planning.grouping.partition import Grouping

TOLERANCE = 1e-6
# Above this, groups × clients², the greedy medians are kept. That is 50 groups of 2,000 clients.
MAX_SWAP_WORK = 2 * 10**8


def by_clustering(
    weights: np.ndarray, count: int, *, gamma: float, beta: float, t: float, epsilon: float
) -> Grouping:
    distance = distances(weights.astype(np.float64))
    cost = distance[:, k_median(distance, count)].min(1).sum()
    # With identical rows the cost is 0, and "closer than 0" must still join them.
    critical = max(gamma * cost / len(weights) / (beta * t * epsilon), TOLERANCE)
    groups = peel(distance < 2 * critical, count)

    members = [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]
    centres = [some[distance[np.ix_(some, some)].sum(1).round(9).argmin()] for some in members]
    to_centres = np.sort(distance[:, centres], 1)
    bad = to_centres[:, 0] >= critical
    if to_centres.shape[1] > 1:
        bad |= to_centres[:, 1] - to_centres[:, 0] <= t / 2 * critical
    notes = []
    if groups.max() + 1 < count:
        notes.append(
            f"The threshold graph ran out after {groups.max() + 1} of {count} groups. "
            "A larger plan.aclc.epsilon cuts it finer."
        )
    details = {"k_median_cost": float(cost), "critical_distance": float(critical)}
    return Grouping(groups, bad, details, notes)


def distances(rows: np.ndarray) -> np.ndarray:
    """Euclidean, between every two rows."""
    products = rows @ rows.T
    return np.sqrt((np.diag(products)[:, None] + np.diag(products) - 2 * products).clip(0))


def k_median(distance: np.ndarray, count: int) -> list[int]:
    """Medians chosen greedily, then swapped one at a time: within 5× of the best (Arya et al.)."""
    medians: list[int] = []
    nearest, costs = np.full(len(distance), distance.max()), distance.sum(1)
    for _ in range(count):
        costs[medians] = np.inf
        medians.append(int(costs.round(9).argmin()))
        closer = np.flatnonzero(distance[medians[-1]] < nearest)
        costs -= np.minimum(distance[:, closer], nearest[closer]).sum(1)
        nearest[closer] = distance[medians[-1], closer]
        costs += np.minimum(distance[:, closer], nearest[closer]).sum(1)
    improved = count * distance.size <= MAX_SWAP_WORK
    while improved:
        improved = False
        for place in range(count):
            others = distance[medians[:place] + medians[place + 1 :]].min(0, initial=np.inf)
            costs = np.minimum(distance, others).sum(1)
            if costs.min() < costs[medians[place]] * (1 - 1e-9):
                medians[place], improved = int(costs.argmin()), True
    return medians


def peel(linked: np.ndarray, count: int) -> np.ndarray:
    """Take the best-linked client and its neighbours, `count` − 1 times; the rest are a group."""
    groups = np.full(len(linked), count - 1)
    left = np.ones(len(linked), bool)
    for group in range(count - 1):
        if not left.any():
            break
        centre = np.where(left, linked[:, left].sum(1), -1).argmax()
        taken = left & linked[centre]
        taken[centre] = True
        groups[taken], left = group, left & ~taken
    return numbered(groups)
