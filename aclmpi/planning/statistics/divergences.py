"""How far apart two clients' distributions are, from their summaries.

Each divergence compares `some` clients with `everyone`, and returns their rows of the matrix Ξ.
Sums run in float64 and results are float32, so the way that rows are shared over ranks leaves no
trace. Equation numbers are those of Ding and Wang, NeurIPS 2022.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import entr

from aclmpi.planning.statistics.summaries import Summaries

# Large matrices are worked through in blocks of rows with about so many entries.
BLOCK_ENTRIES = 2**21
# A smaller Jensen–Shannon divergence is rounding, which the square root would magnify.
MIN_JS = 1e-12


def label_js(some: np.ndarray, everyone: np.ndarray) -> np.ndarray:
    """Return Equation 8 for the Jensen–Shannon divergence (in nats) between label counts.

    A client whose counts are all withheld is taken to have the labels of everyone.
    """
    typical = everyone.sum(0) if everyone.any() else np.ones(everyone.shape[1])
    p = _frequencies(some, typical)
    q = _frequencies(everyone, typical)
    q_entropy = entr(q).sum(1)
    rows = np.empty((len(p), len(q)), np.float32)
    for block in _blocks(len(p), q.size):
        p_entropy = entr(p[block]).sum(1)
        mixture_entropy = entr((p[block, None] + q) / 2).sum(2)
        js = mixture_entropy - (p_entropy[:, None] + q_entropy) / 2
        js[js < MIN_JS] = 0
        rows[block] = np.minimum(1 - np.exp(-js) / 2, np.sqrt(js / 2))
    return rows


def _frequencies(counts: np.ndarray, typical: np.ndarray) -> np.ndarray:
    filled = np.where(counts.any(1, keepdims=True), counts, typical)
    return filled / filled.sum(1, keepdims=True)


def joint(some: Summaries, everyone: Summaries) -> np.ndarray:
    """Return the maximum mean discrepancy between distributions of (input, label).

    It is the root of the unbiased estimate of its square.
    """
    their_means, their_norms = _mean_embeddings(everyone)
    rows = np.empty((len(some.counts), len(their_means)), np.float32)
    for block in _blocks(*rows.shape):
        our_means, our_norms = _mean_embeddings(some.rows(block))
        squared = our_norms[:, None] + their_norms - 2 * (our_means @ their_means.T)
        rows[block] = np.sqrt(np.maximum(squared, 0))
    return rows


def _mean_embeddings(summaries: Summaries) -> tuple[np.ndarray, np.ndarray]:
    """Return each client's mean feature of (input, label), and its unbiased squared norm."""
    sizes = summaries.counts.sum(1).astype(np.float64)
    means = summaries.sums.reshape(len(sizes), -1) / np.maximum(sizes, 1)[:, None]
    over_all_pairs = np.einsum("nd,nd->n", means, means) * sizes**2
    over_distinct_pairs = over_all_pairs - summaries.squares.sum(1)
    return means, over_distinct_pairs / np.maximum(sizes * (sizes - 1), 1)


def class_variances(summaries: Summaries) -> np.ndarray:
    """Return each class's feature variance within a client, pooled over the clients."""
    counts = summaries.counts
    squared_sums = np.einsum("ncd,ncd->nc", summaries.sums, summaries.sums, dtype=np.float64)
    scatter = (summaries.squares - squared_sums / np.maximum(counts, 1)).sum(0)
    freedom = np.maximum(counts - 1, 0).sum(0)
    # The variance over all classes counts as one more observation, for a class that has few.
    overall = scatter.sum() / max(freedom.sum(), 1)
    return (scatter + overall) / (freedom + 1)


@dataclass(frozen=True)
class _ClassMeans:
    """Every client's mean feature of one class."""

    counts: np.ndarray  # (clients,)
    means: np.ndarray  # (clients, features)
    squared_norms: np.ndarray  # (clients,)


def conditional(some: Summaries, everyone: Summaries, variances: np.ndarray) -> np.ndarray:
    """Return the distance between the means of the classes that two clients share; NaN if none.

    A class weighs nᵢnⱼ / (nᵢ + nⱼ), the inverse of its sampling variance, and that variance is
    subtracted. `variances` are those of `class_variances`.
    """
    classes = [_class_means(everyone, label) for label in range(everyone.counts.shape[1])]
    rows = np.empty((len(some.counts), len(everyone.counts)), np.float32)
    for block in _blocks(*rows.shape):
        rows[block] = _conditional_block(some.rows(block), classes, variances)
    return rows


def _class_means(summaries: Summaries, label: int) -> _ClassMeans:
    counts = summaries.counts[:, label].astype(np.float64)
    means = summaries.sums[:, label] / np.maximum(counts, 1)[:, None]
    return _ClassMeans(counts, means, np.einsum("nd,nd->n", means, means))


def _conditional_block(
    some: Summaries, classes: list[_ClassMeans], variances: np.ndarray
) -> np.ndarray:
    shape = (len(some.counts), len(classes[0].counts))
    weighted_squares = np.zeros(shape)
    total_weight = np.zeros(shape)
    for label, theirs in enumerate(classes):
        with_class = np.flatnonzero(some.counts[:, label])
        our_counts = some.counts[with_class, label, None].astype(np.float64)
        our_means = some.sums[with_class, label] / our_counts
        our_norms = np.square(our_means).sum(1)[:, None]
        squared = our_norms + theirs.squared_norms - 2 * (our_means @ theirs.means.T)

        weight = our_counts * theirs.counts / (our_counts + theirs.counts)
        sampling_bias = np.where(theirs.counts > 0, variances[label], 0.0)
        weighted_squares[with_class] += weight * squared - sampling_bias
        total_weight[with_class] += weight
    with np.errstate(invalid="ignore"):
        return np.sqrt(np.maximum(weighted_squares / total_weight, 0))


def fill_gaps(divergence: np.ndarray) -> np.ndarray:
    """Give each pair with no class in common the mean divergence, and the diagonal 0.

    The whole matrix is changed in place, and returned.
    """
    np.fill_diagonal(divergence, np.nan)
    blocks = [divergence[block] for block in _blocks(*divergence.shape)]
    known_count = sum(np.count_nonzero(~np.isnan(block)) for block in blocks)
    known_total = sum(np.nansum(block, dtype=np.float64) for block in blocks)
    mean = known_total / known_count if known_count else 1.0
    for block in blocks:
        block[np.isnan(block)] = mean
    np.fill_diagonal(divergence, 0)
    return divergence


def _blocks(row_count: int, entries_per_row: int) -> list[slice]:
    length = max(1, BLOCK_ENTRIES // entries_per_row)
    return [slice(start, start + length) for start in range(0, row_count, length)]
