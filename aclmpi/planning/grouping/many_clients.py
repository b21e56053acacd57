"""Modularity for many clients, with neither U nor the SDP.

Since U = AAᵀ, a group is fully described by the sum of its members' rows of A. The clients are
bundled around a few seeds, the bundles are grouped as a small problem, and then single clients
move.
"""

import numpy as np

from aclmpi.planning.grouping.modularity import best_of, modularity_matrix, numbered
from aclmpi.planning.statistics.summaries import sum_by

MAX_BUNDLES = 256
MAX_SWEEPS = 30


def row_modularity(weights: np.ndarray, groups: np.ndarray) -> float:
    """Equation 5 for U = AAᵀ, from A."""
    sums = _group_sums(weights, groups)
    everyone = sums.sum(0)
    total = everyone @ everyone
    return float(np.square(sums).sum() / total - np.square(sums @ everyone / total).sum())


def group_rows(
    weights: np.ndarray, count: int | None, rng: np.random.Generator, tries: int | None = None
) -> np.ndarray:
    """Each client's group: `count` groups, or as many as modularity wants."""
    size = len(weights)
    bundles = max(min(MAX_BUNDLES, (size + 1) // 2), count or 1)
    found = []
    for _ in range(tries or int(np.clip(2000 // size, 1, 8))):
        groups = _bundled(weights, bundles, rng)
        if bundles <= MAX_BUNDLES:  # more are there only because as many groups are wanted
            sums = _group_sums(weights, groups)
            matrix = modularity_matrix(sums @ sums.T)
            groups = best_of(matrix, [np.arange(bundles)] * 2, count, rng)[groups]
        found.append(_move_clients(weights, groups, keep_count=count is not None))
    return max(found, key=lambda groups: round(row_modularity(weights, groups), 9))


def _group_sums(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return sum_by(groups, weights, int(groups.max()) + 1).astype(np.float64)


def _bundled(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each client's bundle. Seeds come in batches, from the clients that are served worst."""
    size = len(weights)
    norms = np.sqrt(np.einsum("ij,ij->i", weights, weights))
    bundle, closeness = rng.integers(count, size=size), np.zeros(size)
    for numbers in np.array_split(np.arange(count), min(count, 16)):
        need = np.where(closeness > 1.5, 0, np.square(1 - closeness) + 1e-9)
        seeds = rng.choice(size, len(numbers), replace=False, p=need / need.sum())
        cosines = weights @ weights[seeds].T / norms[seeds] / norms[:, None]
        closer = cosines.max(1) > closeness + 1e-6
        bundle[closer] = numbers[cosines.argmax(1)[closer]]
        closeness[closer] = cosines.max(1)[closer]
        bundle[seeds], closeness[seeds] = numbers, 2
    return bundle


def _move_clients(weights: np.ndarray, groups: np.ndarray, keep_count: bool) -> np.ndarray:
    """Screen all clients in one product, then move each that still gains when its turn comes."""
    everyone = weights.sum(0, dtype=np.float64)
    total = everyone @ everyone
    degrees = (weights @ everyone.astype(weights.dtype)).astype(np.float64)
    selves = np.einsum("ij,ij->i", weights, weights) - degrees**2 / total
    margins = 1e-6 * degrees
    # Many groups get fewer sweeps, so that they take no longer than MAX_BUNDLES would.
    for _ in range(int(np.clip(MAX_SWEEPS * MAX_BUNDLES // (groups.max() + 1), 1, MAX_SWEEPS))):
        groups = numbered(groups)
        count = int(groups.max()) + 1
        slots = count if keep_count else max(count, min(count + 8, MAX_BUNDLES))
        sums = sum_by(groups, weights, slots)
        volumes, members = np.bincount(groups, degrees, slots), np.bincount(groups, None, slots)
        links = weights @ sums.T - np.outer(degrees, volumes / total)
        links[np.arange(len(groups)), groups] -= selves
        gains = links.max(1) - links[np.arange(len(groups)), groups]
        moved = False
        for i in np.flatnonzero(gains > margins):
            own = groups[i]
            link = sums @ weights[i] - degrees[i] * volumes / total
            link[own] -= selves[i]
            best = int(link.argmax())
            if link[best] > link[own] + margins[i] and not (keep_count and members[own] == 1):
                for group, sign in ((own, -1), (best, 1)):
                    sums[group] += sign * weights[i]
                    volumes[group] += sign * degrees[i]
                    members[group] += sign
                groups[i], moved = best, True
        if not moved:
            break
    return numbered(groups)
