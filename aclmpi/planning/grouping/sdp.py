"""The semidefinite relaxation of modularity (Equation 7), and its rounding."""

from typing import NamedTuple

import numpy as np

from aclmpi.planning.grouping.modularity import modularity, numbered
from aclmpi.planning.grouping.solvers import solve

DRAWS = 400
KEPT_DRAWS = 16
MAX_INFEASIBILITY = 0.05


class Relaxation(NamedTuple):
    """`vectors` is None after a failed solve, and `bound` after an inaccurate one too."""

    status: str
    vectors: np.ndarray | None = None
    bound: float | None = None


def relax(matrix: np.ndarray, solver: str) -> Relaxation:
    """Maximise ⟨matrix, X⟩ over X ⪰ 0 with a unit diagonal and no negative entry."""
    import cvxpy as cp

    if len(matrix) == 1 or np.abs(matrix).sum() < 1e-9:
        return Relaxation("not needed", np.ones((len(matrix), 1)), 0.0)
    gram = cp.Variable(matrix.shape, PSD=True)
    objective = cp.Maximize(cp.sum(cp.multiply(matrix / np.abs(matrix).max(), gram)))
    problem = cp.Problem(objective, [cp.diag(gram) == 1, cp.upper_tri(gram) >= 0])
    status = solve(problem, solver, 1e-4)
    return checked(matrix, None if gram.value is None else np.asarray(gram.value), status)


def checked(matrix: np.ndarray, gram: np.ndarray | None, status: str) -> Relaxation:
    """Project a nearly feasible solution onto unit vectors, and reject any other."""
    if not status.startswith("optimal"):
        return Relaxation(status)
    if gram is None or not np.isfinite(gram).all():
        return Relaxation("no solution")
    values, directions = np.linalg.eigh((gram + gram.T) / 2)
    faults = (np.abs(np.diag(gram) - 1).max(), -gram.min(), -values.min() / len(gram))
    if max(faults) > MAX_INFEASIBILITY:
        return Relaxation("infeasible solution")
    # The symmetric root is unique, while eigenvectors' signs are the linear algebra's whim.
    vectors = (directions * np.sqrt(values.clip(0))) @ directions.T
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return Relaxation(
        status, vectors, float((matrix * gram).sum()) if status == "optimal" else None
    )


def roundings(
    matrix: np.ndarray, vectors: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """The best distinct partitions among many cuts by 2 or 3 random hyperplanes, best first."""
    found = {}
    for draw in range(DRAWS):
        planes = 2 + draw % 2
        sides = vectors @ rng.standard_normal((vectors.shape[1], planes)) > 0
        groups = numbered(sides @ 2 ** np.arange(planes))
        found[groups.tobytes()] = groups
    ranked = sorted(found.values(), key=lambda groups: -round(modularity(matrix, groups), 11))
    return ranked[:KEPT_DRAWS]
