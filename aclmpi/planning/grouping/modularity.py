"""Modularity (Equation 5), and a local search for it on a matrix that is small enough to hold.

Throughout, `matrix` is the result of `modularity_matrix`, and `count` is the number of groups
that is wanted, or None to let modularity choose it.
"""

from dataclasses import dataclass

import numpy as np

from aclmpi.planning.grouping.partition import count_groups, renumber_groups

# A gain in modularity that is smaller than this is a rounding error.
MIN_GAIN = 1e-12
# Values are rounded before they are ranked, so that a tie falls alike on every machine.
MODULARITY_DECIMALS = 11
EIGENVECTOR_DECIMALS = 9


def modularity_matrix(similarity: np.ndarray) -> np.ndarray:
    """Return the terms of Equation 5, (w_ij − d_i d_j / 2W) / 2W, for the edge weights w.

    d_i is the sum of row i of `similarity`, and 2W the sum of all its entries.
    """
    degrees = similarity.sum(axis=1)
    total = similarity.sum()
    return (similarity - np.outer(degrees, degrees) / total) / total


def modularity(matrix: np.ndarray, groups: np.ndarray) -> float:
    """Return Q of Equation 5: the sum of `matrix` over all pairs of clients in the same group."""
    same_group = groups[:, None] == groups
    return float(matrix[same_group].sum())


def rounded_modularity(matrix: np.ndarray, groups: np.ndarray) -> float:
    """Return the modularity without its last digits, for ranking partitions."""
    return round(modularity(matrix, groups), MODULARITY_DECIMALS)


def best_refinement(
    matrix: np.ndarray, starts: list[np.ndarray], *, count: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Return the best partition that local search reaches from any of the `starts`.

    With a `count`, as many random partitions of that many groups are tried too. Among equally
    good partitions, the first is returned.
    """
    candidates = [refine(matrix, start, count=count, rng=rng) for start in starts]
    if count is not None:
        for _ in starts:
            at_random = renumber_groups(rng.permutation(len(matrix)) % count)
            candidates.append(_move_clients(matrix, at_random, rng, keep_count=True))
    return max(candidates, key=lambda groups: rounded_modularity(matrix, groups))


def refine(
    matrix: np.ndarray, groups: np.ndarray, *, count: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Return a local optimum of modularity, starting from `groups`.

    Clients move and groups merge for as long as that helps. Then, if `count` is given, groups
    are merged or split until there are that many.
    """
    groups = renumber_groups(groups)
    while True:
        groups = _move_clients(matrix, groups, rng, keep_count=False)
        merged = _merge_groups(matrix, groups, count=None)
        if count_groups(merged) == count_groups(groups):
            break
        groups = merged
    if count is None:
        return groups

    groups = _merge_groups(matrix, groups, count=count)
    if count_groups(groups) < count:
        groups = _split_groups(matrix, groups, count=count, rng=rng)
    return _move_clients(matrix, groups, rng, keep_count=True)


def _move_clients(
    matrix: np.ndarray, groups: np.ndarray, rng: np.random.Generator, *, keep_count: bool
) -> np.ndarray:
    """Move one client at a time to its best group, in random order, until no move gains.

    Unless `keep_count`, a client may also start a group, or be the last to leave one.
    """
    groups = groups.copy()
    slots = count_groups(groups) if keep_count else len(groups) + 1
    member_counts = np.bincount(groups, minlength=slots)
    any_moved = True
    while any_moved:
        any_moved = False
        for client in rng.permutation(len(groups)):
            own = groups[client]
            if keep_count and member_counts[own] == 1:
                continue
            links = np.bincount(groups, weights=matrix[client], minlength=slots)
            links[own] -= matrix[client, client]
            best = int(links.argmax())
            if links[best] > links[own] + MIN_GAIN:
                groups[client] = best
                member_counts[own] -= 1
                member_counts[best] += 1
                any_moved = True
    return renumber_groups(groups)


def _merge_groups(matrix: np.ndarray, groups: np.ndarray, *, count: int | None) -> np.ndarray:
    """Merge the best pair of groups again and again, until `count` are left.

    Without a `count`, stop at the first merge that would lose modularity.
    """
    membership = np.eye(count_groups(groups))[groups]
    links = membership.T @ matrix @ membership
    np.fill_diagonal(links, -np.inf)
    groups = groups.copy()
    for _ in range(len(links) - (count or 1)):
        kept, absorbed = np.unravel_index(links.argmax(), links.shape)
        if count is None and links[kept, absorbed] < -MIN_GAIN:
            break
        links[kept] += links[absorbed]
        links[:, kept] += links[:, absorbed]
        links[absorbed] = -np.inf
        links[:, absorbed] = -np.inf
        groups[groups == absorbed] = kept
    return renumber_groups(groups)


@dataclass(frozen=True, order=True)
class _Cut:
    """One group cut in two. Cuts sort by the modularity that they lose, then by their members."""

    loss: float
    staying: list[int]
    leaving: list[int]


def _split_groups(
    matrix: np.ndarray, groups: np.ndarray, *, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Cut in two the group that loses least by it, again and again, until there are `count`."""
    groups = groups.copy()
    existing = count_groups(groups)
    members = [np.flatnonzero(groups == group) for group in range(existing)]
    cuts = _propose_cuts(matrix, members, rng)
    for new_group in range(existing, count):
        best = min(cuts)
        cuts.remove(best)
        groups[best.leaving] = new_group
        cuts += _propose_cuts(matrix, [np.array(best.staying), np.array(best.leaving)], rng)
    return renumber_groups(groups)


def _propose_cuts(
    matrix: np.ndarray, member_lists: list[np.ndarray], rng: np.random.Generator
) -> list[_Cut]:
    """Return a cut for each of these groups that has two members or more."""
    return [_bisect(matrix, members, rng) for members in member_lists if len(members) > 1]


def _bisect(matrix: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> _Cut:
    """Halve a group along the leading eigenvector of its own matrix, then let clients move."""
    block = matrix[np.ix_(members, members)]
    _, eigenvectors = np.linalg.eigh(block - np.diag(block.sum(axis=1)))
    leading = eigenvectors[:, -1].round(EIGENVECTOR_DECIMALS)
    upper_half = np.argsort(leading, kind="stable")[len(members) // 2 :]

    sides = np.zeros(len(members), np.int64)
    sides[upper_half] = 1
    leaves = _move_clients(block, sides, rng, keep_count=True) == 1
    loss = 2 * float(block[np.ix_(leaves, ~leaves)].sum())
    return _Cut(
        loss=round(loss, MODULARITY_DECIMALS),
        staying=members[~leaves].tolist(),
        leaving=members[leaves].tolist(),
    )
