"""Each client's optimal mix of everyone's data, α* (Theorems 1 and 2).

Row i minimises the bound of Equation 1 over the simplex:

    Σ_j α_ij Ξ_ij + λ √(Σ_j α_ij² / m_j)

Ξ is `divergence`, m is `sizes` and λ is `lam`. The first term is the cost of learning from unlike
clients, and the second that of learning from few examples.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from aclmpi.errors import InputError, RunError
from aclmpi.planning.grouping.solvers import solve

# The closed form works on about this many entries at a time, which bounds its memory.
BLOCK_ENTRIES = 2**18
MAX_NEWTON_STEPS = 100
NEWTON_TOLERANCE = 1e-13
# A smaller λ counts as 0, since its square could underflow.
MIN_LAMBDA = 1e-100

CONE_ACCURACY = 1e-9
# A solver's answer is refused if its sum is further from 1, or its objective further from the
# minimum, than these.
MAX_SUM_ERROR = 1e-3
MAX_OPTIMALITY_GAP = 1e-3
# A smaller weight in a solver's answer stands for 0.
MIN_WEIGHT = 1e-7

# δ of Theorem 1: the chance that its bound fails.
FAILURE_PROBABILITY = 0.05


def optimal_weights(divergence: ArrayLike, sizes: ArrayLike, lam: float) -> np.ndarray:
    """Return the weights α*, whose row i says how much client i should learn from each client.

    `divergence` has the shape (N, N), and `sizes` holds the N clients' numbers of examples. With
    `lam` at 0 a client learns from its nearest clients alone; as it grows, every row tends to the
    clients' shares of all examples. This is Equation 2 of Ding and Wang (NeurIPS 2022).
    """
    divergence = np.asarray(divergence, float)
    sizes = np.asarray(sizes, float)
    if sizes.ndim != 1 or len(sizes) == 0 or divergence.shape != (len(sizes), len(sizes)):
        raise InputError(
            f"The divergence has the shape {divergence.shape} and the sizes {sizes.shape}. "
            "Give (N, N) and (N,)."
        )
    if not (np.isfinite(divergence).all() and np.isfinite(sizes).all() and (sizes > 0).all()):
        raise InputError("Divergences must be finite, and sizes finite and above 0.")
    if not 0 <= lam < math.inf:
        raise InputError(f"lam is {lam}. Give a finite number from 0 up.")
    return closed_form_weights(divergence, sizes, lam)


def closed_form_weights(divergence: np.ndarray, sizes: np.ndarray, lam: float) -> np.ndarray:
    """Return α* by Equation 2: α_ij ∝ m_j [ζ_i − Ξ_ij]₊.

    `divergence` may hold any number of rows. The result has its shape and its dtype.
    """
    weights = np.empty_like(divergence)
    rows_per_block = max(1, BLOCK_ENTRIES // len(sizes))
    for start in range(0, len(divergence), rows_per_block):
        block = slice(start, start + rows_per_block)
        rows = divergence[block].astype(np.float64)
        rows -= rows.min(axis=1, keepdims=True)  # this shifts ζ alike, and leaves α as it is
        cutoff = _find_cutoff(rows, sizes.astype(np.float64), lam)
        unscaled = sizes * np.maximum(cutoff - rows, 0)
        # In the limit as λ goes to 0, only the nearest clients count.
        unscaled = np.where(cutoff > 0, unscaled, sizes * (rows == 0))
        weights[block] = unscaled / unscaled.sum(axis=1, keepdims=True)
    return weights


def _find_cutoff(rows: np.ndarray, sizes: np.ndarray, lam: float) -> np.ndarray:
    """Return ζ of Theorem 2, the divergence from which a client gets no weight, as a column.

    It is the root of Σ_j m_j [ζ − Ξ_j]₊² = λ², for `rows` of Ξ whose least entry is 0. The left
    side is convex and rises, so Newton's method on its square root falls to the root from above,
    and needs no sorting.
    """
    nearest_examples = (rows == 0) @ sizes
    cutoff = lam / np.sqrt(nearest_examples)[:, None]
    if lam < MIN_LAMBDA:
        return np.zeros_like(cutoff)
    for _ in range(MAX_NEWTON_STEPS):
        gaps = np.maximum(cutoff - rows, 0)
        norm = np.sqrt(np.square(gaps) @ sizes)
        inverse_slope = norm / (gaps @ sizes)
        step = ((norm - lam) * inverse_slope)[:, None]
        cutoff -= step
        if (step <= NEWTON_TOLERANCE * cutoff).all():
            break
    return cutoff


def cone_program_weights(
    divergence: np.ndarray, sizes: np.ndarray, lam: float, solver: str
) -> np.ndarray:
    """Return α* by minimising Equation 1 as a second-order cone program, one row at a time.

    It agrees with `closed_form_weights`, so each is the other's check.
    """
    import cvxpy as cp

    row = cp.Parameter(len(sizes))
    alpha = cp.Variable(len(sizes), nonneg=True)
    sampling_error = cp.norm(cp.multiply(1 / np.sqrt(sizes), alpha))
    problem = cp.Problem(cp.Minimize(row @ alpha + lam * sampling_error), [cp.sum(alpha) == 1])

    weights = np.empty(divergence.shape)
    for client, divergences in enumerate(divergence.astype(np.float64)):
        row.value = divergences
        status = solve(problem, solver, CONE_ACCURACY)
        mix = _project_to_simplex(alpha.value) if status.startswith("optimal") else None
        if mix is None or _optimality_gap(mix, divergences, sizes, lam) > MAX_OPTIMALITY_GAP:
            raise RunError(
                f"{solver} did not solve the cone program of client {client} accurately (status "
                f"{status}). Set plan.weights=closed-form, which needs no solver."
            )
        weights[client] = mix
    return weights


def _project_to_simplex(answer: ArrayLike | None) -> np.ndarray | None:
    """Return a solver's answer as weights that sum to 1, or None if it is far from that."""
    if answer is None:
        return None
    alpha = np.asarray(answer)
    if not np.isfinite(alpha).all() or abs(alpha.sum() - 1) > MAX_SUM_ERROR:
        return None
    alpha = np.where(alpha > MIN_WEIGHT, alpha, 0)
    return alpha / alpha.sum()


def _optimality_gap(alpha: np.ndarray, row: np.ndarray, sizes: np.ndarray, lam: float) -> float:
    """Return a bound on how far the objective at `alpha` is above its minimum, as a share of it.

    The objective is convex, so it lies above its tangent, which is least at a simplex's corner.
    """
    gradient = row + lam * alpha / sizes / math.sqrt(alpha**2 @ (1 / sizes))
    objective = gradient @ alpha
    return float((objective - gradient.min()) / abs(objective))


def theory_capacity(dimension: int, examples: int) -> float:
    """Return the paper's λ = μ √(8 (d log 2M + log 8/δ)), with μ = 1 and δ = 0.05.

    d is the model's VC `dimension`, and M the number of `examples` of all clients.
    """
    return math.sqrt(8 * (dimension * math.log(2 * examples) + math.log(8 / FAILURE_PROBABILITY)))
