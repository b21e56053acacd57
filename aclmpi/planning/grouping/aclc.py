"""ACLC (Algorithm 2): groups from clustering the clients' rows of α*.

The paper names no distance between rows. This is the Euclidean one.
"""

import numpy as np

from aclmpi.planning.grouping.partition import Grouping, count_groups, renumber_groups

# With identical rows the K-median cost is 0, and "closer than 0" must still join them.
MIN_CRITICAL_DISTANCE = 1e-6
# Costs are rounded before they are ranked, so that a tie falls alike on every machine.
COST_DECIMALS = 9
# A swap of medians must save this share of the cost.
MIN_SWAP_GAIN = 1e-9
# Where groups × clients² is larger, no swaps are tried. That is 50 groups of 2,000 clients.
MAX_SWAP_WORK = 2 * 10**8


def group_by_clustering(
    weights: np.ndarray, count: int, *, gamma: float, beta: float, t: float, epsilon: float
) -> Grouping:
    """Return up to `count` groups of clients whose rows of `weights` lie close together.

    `gamma`, `beta`, `t` and `epsilon` are the paper's constants. With the K-median cost Φ of N
    clients, they give the critical distance d* = γ (Φ / N) / (β t ε) (lines 3 and 9). Clients that
    are closer than 2 d* are linked (line 10), and the groups are peeled off that graph.
    """
    distance = pairwise_distances(weights.astype(np.float64))
    medians = k_median(distance, count)
    cost = distance[:, medians].min(axis=1).sum()
    critical = max(gamma * cost / len(weights) / (beta * t * epsilon), MIN_CRITICAL_DISTANCE)
    groups = peel(distance < 2 * critical, count)

    notes = []
    if count_groups(groups) < count:
        notes.append(
            f"The threshold graph ran out after {count_groups(groups)} of {count} groups. "
            "A larger plan.aclc.epsilon cuts it finer."
        )
    return Grouping(
        groups=groups,
        bad=_find_bad_clients(distance, groups, critical=critical, t=t),
        details={"k_median_cost": float(cost), "critical_distance": float(critical)},
        notes=notes,
    )


def _find_bad_clients(
    distance: np.ndarray, groups: np.ndarray, *, critical: float, t: float
) -> np.ndarray:
    """Return whether each client is bad (Section 4.2).

    A bad client is d* or more from every group's centre, or its second nearest centre is no more
    than t d* / 2 further away than its nearest.
    """
    centres = [
        _find_centre(distance, np.flatnonzero(groups == group))
        for group in range(count_groups(groups))
    ]
    to_centres = np.sort(distance[:, centres], axis=1)
    nearest = to_centres[:, 0]
    bad = nearest >= critical
    if len(centres) > 1:
        second_nearest = to_centres[:, 1]
        bad |= second_nearest - nearest <= t / 2 * critical
    return bad


def _find_centre(distance: np.ndarray, members: np.ndarray) -> int:
    """Return the member with the least total distance to the others."""
    totals = distance[np.ix_(members, members)].sum(axis=1)
    return int(members[totals.round(COST_DECIMALS).argmin()])


def pairwise_distances(rows: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance between every two rows."""
    products = rows @ rows.T
    squared_norms = np.diag(products)
    return np.sqrt((squared_norms[:, None] + squared_norms - 2 * products).clip(0))


def k_median(distance: np.ndarray, count: int) -> list[int]:
    """Return `count` clients, chosen to make Φ small: the sum of all distances to the nearest.

    This is line 8. The medians are chosen greedily, then swapped one at a time, which brings Φ
    within 5 times its minimum (Arya et al., SIAM Journal on Computing, 2004).
    """
    medians = _choose_medians_greedily(distance, count)
    if count * distance.size > MAX_SWAP_WORK:
        return medians
    return _swap_medians(distance, medians)


def _choose_medians_greedily(distance: np.ndarray, count: int) -> list[int]:
    """Add the median that lowers Φ most, `count` times."""
    medians: list[int] = []
    to_nearest = np.full(len(distance), distance.max())
    cost_if_added = distance.sum(axis=1)
    for _ in range(count):
        cost_if_added[medians] = np.inf
        median = int(cost_if_added.round(COST_DECIMALS).argmin())
        medians.append(median)

        # Only the terms of the clients that this median takes over need to be replaced.
        closer = np.flatnonzero(distance[median] < to_nearest)
        cost_if_added -= np.minimum(distance[:, closer], to_nearest[closer]).sum(axis=1)
        to_nearest[closer] = distance[median, closer]
        cost_if_added += np.minimum(distance[:, closer], to_nearest[closer]).sum(axis=1)
    return medians


def _swap_medians(distance: np.ndarray, medians: list[int]) -> list[int]:
    """Replace each median in turn by the best client for its place, until Φ stops falling."""
    medians = list(medians)
    improved = True
    while improved:
        improved = False
        for place in range(len(medians)):
            others = medians[:place] + medians[place + 1 :]
            to_others = distance[others].min(axis=0, initial=np.inf)
            cost_if_chosen = np.minimum(distance, to_others).sum(axis=1)
            current_cost = cost_if_chosen[medians[place]]
            if cost_if_chosen.min() < current_cost * (1 - MIN_SWAP_GAIN):
                medians[place] = int(cost_if_chosen.argmin())
                improved = True
    return medians


def peel(linked: np.ndarray, count: int) -> np.ndarray:
    """Return each client's group, from the threshold graph's adjacency matrix (lines 11 to 15).

    The best-linked client and its neighbours leave as a group, `count` − 1 times, and the rest
    are the last group. If the clients run out first, there are fewer groups.
    """
    last_group = count - 1
    groups = np.full(len(linked), last_group)
    remaining = np.ones(len(linked), bool)
    for group in range(last_group):
        if not remaining.any():
            break
        degrees = linked[:, remaining].sum(axis=1)
        hub = np.where(remaining, degrees, -1).argmax()
        taken = remaining & linked[hub]
        taken[hub] = True
        groups[taken] = group
        remaining &= ~taken
    return renumber_groups(groups)
