"""Modularity (Equation 5) and its local search, on a matrix small enough to hold."""

import numpy as np

TOLERANCE = 1e-12


def numbered(groups: np.ndarray) -> np.ndarray:
    """The same partition, with groups numbered from 0 in order of their first member."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def modularity_matrix(similarity: np.ndarray) -> np.ndarray:
    degrees, total = similarity.sum(1), similarity.sum()
    return (similarity - np.outer(degrees, degrees) / total) / total


def modularity(matrix: np.ndarray, groups: np.ndarray) -> float:
    return float(matrix[groups[:, None] == groups].sum())


def refine(
    matrix: np.ndarray, groups: np.ndarray, count: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Move clients and merge groups while that helps, then reach `count` groups if given."""
    groups = numbered(groups)
    while True:
        groups = _move(matrix, groups, rng, keep_count=False)
        merged = _merge(matrix, groups, None)
        if merged.max() == groups.max():
            break
        groups = merged
    if count is None:
        return groups
    groups = _merge(matrix, groups, count)
    if groups.max() + 1 < count:
        groups = _split(matrix, groups, count, rng)
    return _move(matrix, groups, rng, keep_count=True)


def best_of(
    matrix: np.ndarray, starts: list[np.ndarray], count: int | None, rng: np.random.Generator
) -> np.ndarray:
    """The best refinement of any start; among equals, the first."""
    refined = [refine(matrix, start, count, rng) for start in starts]
    if count is not None:
        refined += [_move(matrix, _dealt(len(matrix), count, rng), rng, True) for _ in starts]
    return max(refined, key=lambda groups: round(modularity(matrix, groups), 11))


def _dealt(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    return numbered(rng.permutation(size) % count)


def _move(
    matrix: np.ndarray, groups: np.ndarray, rng: np.random.Generator, keep_count: bool
) -> np.ndarray:
    """Single moves to the best group, until none gains. Unless `keep_count`, also to a new one."""
    groups, size = groups.copy(), len(groups)
    slots = int(groups.max()) + 1 if keep_count else size + 1
    members = np.bincount(groups, minlength=slots)
    moved = True
    while moved:
        moved = False
        for i in rng.permutation(size):
            own = groups[i]
            if keep_count and members[own] == 1:
                continue
            links = np.bincount(groups, matrix[i], slots)
            links[own] -= matrix[i, i]
            best = int(links.argmax())
            if links[best] > links[own] + TOLERANCE:
                groups[i], moved = best, True
                members[own] -= 1
                members[best] += 1
    return numbered(groups)


def _merge(matrix: np.ndarray, groups: np.ndarray, count: int | None) -> np.ndarray:
    """Merge the best pair: until `count` groups are left, or else while that loses nothing."""
    member = np.eye(int(groups.max()) + 1)[groups]
    links = member.T @ matrix @ member
    np.fill_diagonal(links, -np.inf)
    groups = groups.copy()
    for _ in range(len(links) - (count or 1)):
        kept, gone = np.unravel_index(links.argmax(), links.shape)
        if count is None and links[kept, gone] < -TOLERANCE:
            break
        links[kept] += links[gone]
        links[:, kept] += links[:, gone]
        links[gone] = links[:, gone] = -np.inf
        groups[groups == gone] = kept
    return numbered(groups)


def _split(
    matrix: np.ndarray, groups: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Until there are `count`, halve the group that loses least, along its leading eigenvector."""

    def cuts(inside: np.ndarray) -> list[tuple[float, list[int], list[int]]]:
        if len(inside) < 2:
            return []
        block = matrix[np.ix_(inside, inside)]
        leading = np.linalg.eigh(block - np.diag(block.sum(1)))[1][:, -1]
        side = np.zeros(len(inside), np.int64)
        side[np.argsort(leading.round(9), kind="stable")[len(inside) // 2 :]] = 1
        leaves = _move(block, side, rng, keep_count=True) == 1
        loss = round(2 * float(block[np.ix_(leaves, ~leaves)].sum()), 11)
        return [(loss, inside[~leaves].tolist(), inside[leaves].tolist())]

    groups, first = groups.copy(), int(groups.max()) + 1
    options = [cut for group in range(first) for cut in cuts(np.flatnonzero(groups == group))]
    for number in range(first, count):
        options.remove(best := min(options))
        groups[best[2]] = number
        options += cuts(np.array(best[1])) + cuts(np.array(best[2]))
    return numbered(groups)
