"""The semidefinite relaxation of modularity (Equation 7), and its rounding to groups.

The relaxation gives each client a unit vector ν_i in place of a group. The solver works on their
Gram matrix X, where X_ij = ν_i · ν_j.
"""

from dataclasses import dataclass

import numpy as np

from aclmpi.planning.grouping.modularity import rounded_modularity
from aclmpi.planning.grouping.partition import renumber_groups
from aclmpi.planning.grouping.solvers import solve

SOLVER_ACCURACY = 1e-4
# SCS returns slightly infeasible matrices. One that breaks a constraint by more is rejected.
MAX_INFEASIBILITY = 0.05
# If the entries of the modularity matrix add up to less in size, all partitions are equally good.
NEGLIGIBLE_MODULARITY = 1e-9

HYPERPLANE_COUNTS = (2, 3)
DRAWS = 400
KEPT_DRAWS = 16


@dataclass(frozen=True, kw_only=True)
class Relaxation:
    """The outcome of solving Equation 7."""

    status: str  # the solver's, or why its answer was rejected
    vectors: np.ndarray | None = None  # a row ν_i for each client; None after a failed solve
    bound: float | None = None  # on any partition's modularity; None unless solved accurately


def relax(matrix: np.ndarray, solver: str) -> Relaxation:
    """Solve Equation 7 for a modularity matrix.

    That is, maximise ⟨matrix, X⟩ over the X ⪰ 0 with a unit diagonal and no negative entry.
    """
    import cvxpy as cp

    if len(matrix) == 1 or np.abs(matrix).sum() < NEGLIGIBLE_MODULARITY:
        return Relaxation(status="not needed", vectors=np.ones((len(matrix), 1)), bound=0.0)

    gram = cp.Variable(matrix.shape, PSD=True)
    scaled = matrix / np.abs(matrix).max()
    objective = cp.Maximize(cp.sum(cp.multiply(scaled, gram)))
    problem = cp.Problem(objective, [cp.diag(gram) == 1, cp.upper_tri(gram) >= 0])
    status = solve(problem, solver, SOLVER_ACCURACY)
    solution = None if gram.value is None else np.asarray(gram.value)
    return project_solution(matrix, solution, status)


def project_solution(matrix: np.ndarray, gram: np.ndarray | None, status: str) -> Relaxation:
    """Turn a solver's nearly feasible `gram` into unit vectors, and reject any other answer."""
    if not status.startswith("optimal"):
        return Relaxation(status=status)
    if gram is None or not np.isfinite(gram).all():
        return Relaxation(status="no solution")

    eigenvalues, eigenvectors = np.linalg.eigh((gram + gram.T) / 2)
    diagonal_error = np.abs(np.diag(gram) - 1).max()
    negative_entry = -gram.min()
    negative_eigenvalue = -eigenvalues.min() / len(gram)
    if max(diagonal_error, negative_entry, negative_eigenvalue) > MAX_INFEASIBILITY:
        return Relaxation(status="infeasible solution")

    # The symmetric square root is unique, while the eigenvectors' signs depend on the library.
    vectors = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    bound = float((matrix * gram).sum()) if status == "optimal" else None
    return Relaxation(status=status, vectors=vectors, bound=bound)


def round_by_hyperplanes(
    matrix: np.ndarray, vectors: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the best distinct partitions among many random roundings, the best first.

    A rounding draws 2 or 3 hyperplanes, and groups the clients whose vectors lie on the same
    sides of them all (Algorithm 1, lines 9 and 10).
    """
    distinct: dict[bytes, np.ndarray] = {}
    for draw in range(DRAWS):
        plane_count = HYPERPLANE_COUNTS[draw % len(HYPERPLANE_COUNTS)]
        normals = rng.standard_normal((vectors.shape[1], plane_count))
        above = vectors @ normals > 0
        bit_values = 2 ** np.arange(plane_count)
        groups = renumber_groups(above @ bit_values)
        distinct[groups.tobytes()] = groups
    ranked = sorted(distinct.values(), key=lambda groups: -rounded_modularity(matrix, groups))
    return ranked[:KEPT_DRAWS]
