"""Each client's optimal mix of everyone's data (Ding & Wang, Theorems 1 and 2).

Row i minimises Σ_j α_ij Ξ_ij + λ √(Σ_j α_ij² / m_j) over the simplex, where Ξ is `divergence`,
m is `sizes` and λ is `lam`.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from aclmpi.errors import InputError, RunError
from aclmpi.planning.grouping.solvers import solve

BLOCK_ENTRIES = 2**18


def optimal_weights(divergence: ArrayLike, sizes: ArrayLike, lam: float) -> np.ndarray:
    """The weights α* (N, N) in closed form, from divergences (N, N) and example counts (N,)."""
    divergence, sizes = np.asarray(divergence, float), np.asarray(sizes, float)
    if sizes.ndim != 1 or divergence.shape != (len(sizes), len(sizes)) or len(sizes) == 0:
        raise InputError(
            f"The divergence has the shape {divergence.shape} and the sizes {sizes.shape}. "
            "Give (N, N) and (N,)."
        )
    if not (np.isfinite(divergence).all() and np.isfinite(sizes).all() and (sizes > 0).all()):
        raise InputError("Divergences must be finite, and sizes finite and above 0.")
    if not 0 <= lam < math.inf:
        raise InputError(f"lam is {lam}. Give a finite number from 0 up.")
    return closed_form(divergence, sizes, lam)


def closed_form(divergence: np.ndarray, sizes: np.ndarray, lam: float) -> np.ndarray:
    """α_ij ∝ m_j [ζ_i − Ξ_ij]₊, for any number of rows, in the type of `divergence`."""
    weights = np.empty_like(divergence)
    length = max(1, BLOCK_ENTRIES // len(sizes))
    for start in range(0, len(divergence), length):
        rows = divergence[start : start + length].astype(np.float64)
        rows -= rows.min(1, keepdims=True)
        level = _level(rows, sizes.astype(np.float64), lam)
        block = sizes * np.maximum(level - rows, 0)
        block = np.where(level > 0, block, sizes * (rows == 0))  # the limit as λ goes to 0
        weights[start : start + length] = block / block.sum(1, keepdims=True)
    return weights


def _level(rows: np.ndarray, sizes: np.ndarray, lam: float) -> np.ndarray:
    """ζ (rows, 1), the root of Σ_j m_j [ζ − Ξ_j]₊² = λ², for rows whose least entry is 0.

    The left side is convex and rises, so Newton's method on its square root falls to the root
    from above and needs no sorting.
    """
    level = lam / np.sqrt((rows == 0) @ sizes)[:, None]
    if lam < 1e-100:
        return np.zeros_like(level)
    for _ in range(100):
        gaps = np.maximum(level - rows, 0)
        norm = np.sqrt(np.square(gaps) @ sizes)
        step = ((norm - lam) * (norm / (gaps @ sizes)))[:, None]
        level -= step
        if (step <= 1e-13 * level).all():
            break
    return level


def conic(divergence: np.ndarray, sizes: np.ndarray, lam: float, solver: str) -> np.ndarray:
    """The same weights from the second-order cone program, a row at a time."""
    import cvxpy as cp

    row, alpha = cp.Parameter(len(sizes)), cp.Variable(len(sizes), nonneg=True)
    spread = cp.norm(cp.multiply(1 / np.sqrt(sizes), alpha))
    problem = cp.Problem(cp.Minimize(row @ alpha + lam * spread), [cp.sum(alpha) == 1])
    weights = np.empty(divergence.shape)
    for i, values in enumerate(divergence.astype(np.float64)):
        row.value = values
        status = solve(problem, solver, 1e-9)
        solved = status.startswith("optimal") and alpha.value is not None
        found = _projected(np.asarray(alpha.value)) if solved else None
        if found is None or _optimality_gap(found, values, sizes, lam) > 1e-3:
            raise RunError(
                f"{solver} did not solve the cone program of client {i} accurately (status "
                f"{status}). Set plan.weights=closed-form, which needs no solver."
            )
        weights[i] = found
    return weights


def _projected(alpha: np.ndarray | None) -> np.ndarray | None:
    if alpha is None or not np.isfinite(alpha).all() or abs(alpha.sum() - 1) > 1e-3:
        return None
    alpha = np.where(alpha > 1e-7, alpha, 0)
    return alpha / alpha.sum()


def _optimality_gap(alpha: np.ndarray, row: np.ndarray, sizes: np.ndarray, lam: float) -> float:
    """By convexity, a bound on how far the objective is above its minimum, as a share of it."""
    slope = row + lam * alpha / sizes / math.sqrt(alpha**2 @ (1 / sizes))
    return float((slope @ alpha - slope.min()) / abs(slope @ alpha))


def theory_capacity(dimension: int, examples: int) -> float:
    """The paper's λ = μ √(8 (d log 2M + log 8/δ)), with μ = 1 and δ = 0.05."""
    return math.sqrt(8 * (dimension * math.log(2 * examples) + math.log(8 / 0.05)))
