"""ACLMM (Ding & Wang, Algorithm 1): groups that maximise the modularity of U = AAᵀ."""

import numpy as np

from aclmpi.planning.grouping import sdp
from aclmpi.planning.grouping.many_clients import group_rows, row_modularity
from aclmpi.planning.grouping.modularity import best_of, modularity, modularity_matrix
from aclmpi.planning.grouping.partition import Grouping


def by_sdp(
    weights: np.ndarray, sizes: np.ndarray, count: int | None, solver: str, rng: np.random.Generator
) -> Grouping:
    """Relax, round and refine. `count` None lets modularity choose the number of groups."""
    rows = weights.astype(np.float64)
    matrix = modularity_matrix(rows @ rows.T)
    relaxed = sdp.relax(matrix, solver)
    details = {"solver": solver, "status": relaxed.status, "bound": relaxed.bound}
    if relaxed.vectors is None:
        grouping = by_rows(weights, sizes, count, rng)
        note = f"The SDP failed ({solver}: {relaxed.status}), so the large planner made the groups."
        return grouping._replace(details=grouping.details | details, notes=[note])
    starts = sdp.roundings(matrix, relaxed.vectors, rng)
    groups = best_of(matrix, starts, count, rng)
    found = {"planner": "sdp", "modularity": modularity(matrix, groups)}
    found["rounded_modularity"] = modularity(matrix, starts[0])
    notes = [] if relaxed.bound is not None else ["The SDP's solution is inaccurate: no bound."]
    return Grouping(groups, bad_clients(weights, groups, sizes), found | details, notes)


def by_rows(
    weights: np.ndarray, sizes: np.ndarray, count: int | None, rng: np.random.Generator
) -> Grouping:
    groups = group_rows(weights, count, rng)
    details = {"planner": "large", "modularity": row_modularity(weights, groups)}
    return Grouping(groups, bad_clients(weights, groups, sizes), details, [])


def bad_clients(weights: np.ndarray, groups: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Those outside their group's largest part, once edges of U below 1/N are cut.

    Among parts with equally many clients, the one with most examples is kept.
    """
    # Identical clients of equal size sit exactly on the threshold.
    threshold = (1 - 1e-4) / len(weights)
    bad = np.zeros(len(weights), bool)
    for group in range(groups.max() + 1):
        members = np.flatnonzero(groups == group)
        parts = _strong_parts(weights[members], threshold)
        kept = np.lexsort((-np.bincount(parts, sizes[members]), -np.bincount(parts)))[0]
        bad[members] = parts != kept
    return bad


def _strong_parts(rows: np.ndarray, threshold: float) -> np.ndarray:
    """Connected components, from a few rows of U at a time."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if not (used := rows.any(0)).all():
        rows = rows[:, used]
    parts, unread = np.arange(len(rows)), np.ones(len(rows), bool)
    while True:
        # An edge that joins two parts has an end outside the largest: no other row is needed.
        block = np.flatnonzero(unread & (parts != np.bincount(parts).argmax()))[:128]
        if len(block) == 0:
            return parts
        unread[block] = False
        ours, theirs = np.nonzero(rows[block] @ rows.T >= threshold)
        edges = (np.ones(len(ours)), (parts[block[ours]], parts[theirs]))
        graph = coo_array(edges, shape=(parts.max() + 1,) * 2)
        parts = connected_components(graph, directed=False)[1][parts]
