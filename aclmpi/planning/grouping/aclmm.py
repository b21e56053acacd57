"""ACLMM (Algorithm 1): groups that maximise the modularity of the clients' similarity.

The similarity is U of Equation 3. The rows of A sum to 1, so its normalisation vanishes and
U = AAᵀ. `count` is the number of groups that is wanted, or None to let modularity choose it.
"""

from dataclasses import replace

import numpy as np

from aclmpi.planning.grouping import sdp
from aclmpi.planning.grouping.many_clients import group_rows, row_modularity
from aclmpi.planning.grouping.modularity import best_refinement, modularity, modularity_matrix
from aclmpi.planning.grouping.partition import Grouping, count_groups

# An edge of U below 1/N is weak. Identical clients of equal size sit exactly on that threshold,
# so it is lowered by this share, to allow for rounding.
WEAK_EDGE_SLACK = 1e-4
SIMILARITY_ROWS_AT_ONCE = 128


def group_by_sdp(
    weights: np.ndarray,
    sizes: np.ndarray,
    *,
    count: int | None,
    solver: str,
    rng: np.random.Generator,
) -> Grouping:
    """Return the groups from the paper's SDP (Equation 7), rounded and refined by local search.

    If the solver fails, `group_without_sdp` makes the groups, and a note says so.
    """
    rows = weights.astype(np.float64)
    matrix = modularity_matrix(rows @ rows.T)
    relaxation = sdp.relax(matrix, solver)
    solver_details = {"solver": solver, "status": relaxation.status, "bound": relaxation.bound}

    if relaxation.vectors is None:
        fallback = group_without_sdp(weights, sizes, count=count, rng=rng)
        note = (
            f"The SDP failed ({solver}: {relaxation.status}), so the large planner made the groups."
        )
        return replace(fallback, details=fallback.details | solver_details, notes=[note])

    roundings = sdp.round_by_hyperplanes(matrix, relaxation.vectors, rng)
    groups = best_refinement(matrix, roundings, count=count, rng=rng)
    details = {
        "planner": "sdp",
        "modularity": modularity(matrix, groups),
        "rounded_modularity": modularity(matrix, roundings[0]),
    }
    notes = []
    if relaxation.bound is None:
        notes.append("The SDP's solution is inaccurate: no bound.")
    return Grouping(
        groups=groups,
        bad=find_bad_clients(weights, groups, sizes),
        details=details | solver_details,
        notes=notes,
    )


def group_without_sdp(
    weights: np.ndarray, sizes: np.ndarray, *, count: int | None, rng: np.random.Generator
) -> Grouping:
    """Return the groups from local search alone: the "large planner", which never forms U."""
    groups = group_rows(weights, count=count, rng=rng)
    return Grouping(
        groups=groups,
        bad=find_bad_clients(weights, groups, sizes),
        details={"planner": "large", "modularity": row_modularity(weights, groups)},
    )


def find_bad_clients(weights: np.ndarray, groups: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return whether each client is bad (Algorithm 1, line 4).

    Once the weak edges are cut, a group may fall into components, and those outside the largest
    are bad. Among components with equally many clients, the one with most examples is kept.
    """
    threshold = (1 - WEAK_EDGE_SLACK) / len(weights)
    bad = np.zeros(len(weights), bool)
    for group in range(count_groups(groups)):
        members = np.flatnonzero(groups == group)
        components = _find_components(weights[members], threshold)
        client_counts = np.bincount(components)
        example_counts = np.bincount(components, weights=sizes[members])
        largest_first = np.lexsort((-example_counts, -client_counts))
        bad[members] = components != largest_first[0]
    return bad


def _find_components(rows: np.ndarray, threshold: float) -> np.ndarray:
    """Return each client's connected component, under the edges of U from `threshold` up.

    `rows` are some clients' rows of A. Only a few rows of U are computed at a time.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    used_columns = rows.any(axis=0)
    if not used_columns.all():
        rows = rows[:, used_columns]

    components = np.arange(len(rows))
    unread = np.ones(len(rows), bool)
    while True:
        # An edge that joins two components has an end outside the largest one, so the rows of
        # the largest are never needed.
        outside_largest = components != np.bincount(components).argmax()
        block = np.flatnonzero(unread & outside_largest)[:SIMILARITY_ROWS_AT_ONCE]
        if len(block) == 0:
            return components
        unread[block] = False

        places_in_block, neighbours = np.nonzero(rows[block] @ rows.T >= threshold)
        ends = (components[block[places_in_block]], components[neighbours])
        node_count = count_groups(components)
        graph = coo_array((np.ones(len(neighbours)), ends), shape=(node_count, node_count))
        _, joined = connected_components(graph, directed=False)
        components = joined[components]
