"""Modularity (Equation 5) for many clients, with neither U nor the SDP.

Since U = AAᵀ, a group is fully described by the sum of its members' rows of A. The clients are
bundled around a few seeds, the bundles are grouped as a small problem, and then single clients
move. A client's degree is the sum of its row of U, and a group's volume the sum of its degrees.
"""

from dataclasses import dataclass

import numpy as np

from aclmpi.planning.grouping.modularity import best_refinement, modularity_matrix
from aclmpi.planning.grouping.partition import count_groups, renumber_groups
from aclmpi.planning.statistics.summaries import sum_by

# A small problem is tried several times: as often as takes about this many clients in all.
CLIENTS_OVER_ALL_TRIES = 2000
MAX_TRIES = 8
# The tries are ranked on rounded values, so that a tie falls alike on every machine.
RANKING_DECIMALS = 9

MAX_BUNDLES = 256
SEED_BATCHES = 16
# A seed's closeness to its bundle is above any cosine, so that no later seed takes it away.
SEED_CLOSENESS = 2
# Any client that is no seed yet keeps some chance to become one.
MIN_SEED_CHANCE = 1e-9
MIN_COSINE_GAIN = 1e-6

MAX_SWEEPS = 30
# How many groups a sweep may start, where their number is free.
MAX_NEW_GROUPS = 8
# A client moves only for a gain of this share of its degree; less may be a rounding error.
MIN_RELATIVE_GAIN = 1e-6


def row_modularity(weights: np.ndarray, groups: np.ndarray) -> float:
    """Return Q of Equation 5 for U = AAᵀ, computed from A, which is `weights`."""
    sums = _sum_rows_by_group(weights, groups)
    everyone = sums.sum(axis=0)
    total = everyone @ everyone
    share_inside_groups = np.square(sums).sum() / total
    share_by_chance = np.square(sums @ everyone / total).sum()
    return float(share_inside_groups - share_by_chance)


def group_rows(weights: np.ndarray, *, count: int | None, rng: np.random.Generator) -> np.ndarray:
    """Return each client's group: one of `count`, or of as many as modularity wants if None."""
    tries = int(np.clip(CLIENTS_OVER_ALL_TRIES // len(weights), 1, MAX_TRIES))
    candidates = [_search_once(weights, count, rng) for _ in range(tries)]
    return max(
        candidates, key=lambda groups: round(row_modularity(weights, groups), RANKING_DECIMALS)
    )


def _search_once(weights: np.ndarray, count: int | None, rng: np.random.Generator) -> np.ndarray:
    """Bundle the clients, group the bundles, and then let single clients move."""
    half_the_clients = (len(weights) + 1) // 2
    bundle_count = max(min(MAX_BUNDLES, half_the_clients), count or 1)
    bundles = _bundle_clients(weights, bundle_count, rng)

    if bundle_count > MAX_BUNDLES:
        groups = bundles  # there are so many only because as many groups are wanted
    else:
        sums = _sum_rows_by_group(weights, bundles)
        matrix = modularity_matrix(sums @ sums.T)
        each_alone = np.arange(bundle_count)
        # The search moves bundles in random order, so the same start is worth a second go.
        group_of_bundle = best_refinement(matrix, [each_alone, each_alone], count=count, rng=rng)
        groups = group_of_bundle[bundles]
    return _move_clients(weights, groups, keep_count=count is not None)


def _sum_rows_by_group(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return sum_by(groups, weights, count_groups(groups)).astype(np.float64)


def _bundle_clients(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each client's bundle: that of the seed whose row is nearest to its own, by cosine.

    The `count` seeds are drawn in batches, mostly from the clients that are far from all so far.
    """
    client_count = len(weights)
    norms = np.sqrt(np.einsum("ij,ij->i", weights, weights))
    bundles = rng.integers(count, size=client_count)
    closeness = np.zeros(client_count)
    for new_bundles in np.array_split(np.arange(count), min(count, SEED_BATCHES)):
        is_seed = closeness == SEED_CLOSENESS
        chances = np.where(is_seed, 0, np.square(1 - closeness) + MIN_SEED_CHANCE)
        seeds = rng.choice(client_count, len(new_bundles), replace=False, p=chances / chances.sum())

        cosines = weights @ weights[seeds].T / norms[seeds] / norms[:, None]
        best_cosines = cosines.max(axis=1)
        closer = best_cosines > closeness + MIN_COSINE_GAIN
        bundles[closer] = new_bundles[cosines.argmax(axis=1)[closer]]
        closeness[closer] = best_cosines[closer]
        bundles[seeds] = new_bundles
        closeness[seeds] = SEED_CLOSENESS
    return bundles


@dataclass(frozen=True, kw_only=True)
class _SimilarityGraph:
    """What the moves need to know of U = AAᵀ, all of it computed from A."""

    weights: np.ndarray  # A
    total: float  # the sum of U, which is 2W in Equation 5
    degrees: np.ndarray
    self_links: np.ndarray  # U_ii − d_i² / 2W: what a client brings to whichever group it is in

    @classmethod
    def from_weights(cls, weights: np.ndarray) -> "_SimilarityGraph":
        everyone = weights.sum(axis=0, dtype=np.float64)
        total = everyone @ everyone
        degrees = (weights @ everyone.astype(weights.dtype)).astype(np.float64)
        self_links = np.einsum("ij,ij->i", weights, weights) - degrees**2 / total
        return cls(weights=weights, total=total, degrees=degrees, self_links=self_links)


def _move_clients(weights: np.ndarray, groups: np.ndarray, *, keep_count: bool) -> np.ndarray:
    """Return the partition after sweeps of single moves, which end when nobody gains.

    Unless `keep_count`, a client may also start a group, or be the last to leave one.
    """
    graph = _SimilarityGraph.from_weights(weights)
    # Many groups get fewer sweeps, so that they take no longer than MAX_BUNDLES groups would.
    sweeps = int(np.clip(MAX_SWEEPS * MAX_BUNDLES // count_groups(groups), 1, MAX_SWEEPS))
    groups = renumber_groups(groups)
    for _ in range(sweeps):
        after_sweep = _sweep(graph, groups, keep_count=keep_count)
        if np.array_equal(after_sweep, groups):
            break
        groups = renumber_groups(after_sweep)
    return groups


def _sweep(graph: _SimilarityGraph, groups: np.ndarray, *, keep_count: bool) -> np.ndarray:
    """Screen all clients in one product, then move each that still gains when its turn comes."""
    weights = graph.weights
    degrees = graph.degrees
    groups = groups.copy()
    slots = count_groups(groups)
    if not keep_count:
        slots = max(slots, min(slots + MAX_NEW_GROUPS, MAX_BUNDLES))
    sums = sum_by(groups, weights, slots)
    volumes = np.bincount(groups, weights=degrees, minlength=slots)
    member_counts = np.bincount(groups, minlength=slots)
    min_gains = MIN_RELATIVE_GAIN * degrees

    all_links = weights @ sums.T - np.outer(degrees, volumes / graph.total)
    at_own_group = (np.arange(len(groups)), groups)
    all_links[at_own_group] -= graph.self_links
    gains = all_links.max(axis=1) - all_links[at_own_group]

    for client in np.flatnonzero(gains > min_gains):
        own = groups[client]
        if keep_count and member_counts[own] == 1:
            continue
        links = sums @ weights[client] - degrees[client] * volumes / graph.total
        links[own] -= graph.self_links[client]
        best = int(links.argmax())
        if links[best] > links[own] + min_gains[client]:
            groups[client] = best
            sums[own] -= weights[client]
            sums[best] += weights[client]
            volumes[own] -= degrees[client]
            volumes[best] += degrees[client]
            member_counts[own] -= 1
            member_counts[best] += 1
    return groups
