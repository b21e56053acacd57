"""How far apart two clients' distributions are, from their summaries.

Each function compares some clients with all of them, and gives rows of the matrix Ξ. Sums run
in float64 and results are float32, so the way that rows are shared over ranks leaves no trace.
"""

import numpy as np
from scipy.special import entr

from aclmpi.planning.statistics.summaries import Summaries

BLOCK_ENTRIES = 2**21


def _blocks(rows: int, columns: int) -> list[slice]:
    length = max(1, BLOCK_ENTRIES // columns)
    return [slice(start, start + length) for start in range(0, rows, length)]


def label_js(some: np.ndarray, everyone: np.ndarray) -> np.ndarray:
    """Equation 8, with the Jensen–Shannon divergence (in nats) of label counts."""
    p, q = (counts / counts.sum(1, keepdims=True) for counts in (some, everyone))
    rows = np.empty((len(p), len(q)), np.float32)
    q_entropy = entr(q).sum(1)
    for block in _blocks(len(p), q.size):
        mixed = entr((p[block, None] + q) / 2).sum(2)
        js = mixed - (entr(p[block]).sum(1)[:, None] + q_entropy) / 2
        js[js < 1e-12] = 0
        rows[block] = np.minimum(1 - np.exp(-js) / 2, np.sqrt(js / 2))
    return rows


def joint(some: Summaries, everyone: Summaries) -> np.ndarray:
    """The MMD between (input, label) distributions, from the unbiased estimate of its square."""
    theirs, their_norms = _embeddings(everyone)
    rows = np.empty((len(some.counts), len(theirs)), np.float32)
    for block in _blocks(*rows.shape):
        ours, our_norms = _embeddings(some.rows(block))
        squared = our_norms[:, None] + their_norms - 2 * (ours @ theirs.T)
        rows[block] = np.sqrt(np.maximum(squared, 0))
    return rows


def _embeddings(summaries: Summaries) -> tuple[np.ndarray, np.ndarray]:
    """Each client's mean feature of (input, label), and its squared norm less sampling bias."""
    sizes = summaries.counts.sum(1).astype(np.float64)
    means = summaries.sums.reshape(len(sizes), -1) / sizes[:, None]
    pairs = np.einsum("nd,nd->n", means, means) * sizes**2 - summaries.squares.sum(1)
    return means, pairs / np.maximum(sizes * (sizes - 1), 1)


def class_variances(summaries: Summaries) -> np.ndarray:
    """Each class's feature variance within a client, pooled over the clients."""
    counts = summaries.counts
    explained = np.einsum("ncd,ncd->nc", summaries.sums, summaries.sums, dtype=np.float64)
    scatter = (summaries.squares - explained / np.maximum(counts, 1)).sum(0)
    freedom = np.maximum(counts - 1, 0).sum(0)
    overall = scatter.sum() / max(freedom.sum(), 1)
    return (scatter + overall) / (freedom + 1)


def conditional(some: Summaries, everyone: Summaries, variances: np.ndarray) -> np.ndarray:
    """The distance between the means of the classes that two clients share; NaN if none.

    A class weighs n_i n_j / (n_i + n_j), the inverse of its sampling variance, and that
    variance is subtracted.
    """
    means = []
    for label in range(everyone.counts.shape[1]):
        counts = everyone.counts[:, label].astype(np.float64)
        mean = everyone.sums[:, label] / np.maximum(counts, 1)[:, None]
        means.append((counts, mean, np.einsum("nd,nd->n", mean, mean)))
    rows = np.empty((len(some.counts), len(everyone.counts)), np.float32)
    for block in _blocks(*rows.shape):
        part = some.rows(block)
        total, weight = np.zeros((2, *rows[block].shape))
        for label, (counts, mean, norms) in enumerate(means):
            have = np.flatnonzero(part.counts[:, label])
            ours = part.counts[have, label, None].astype(np.float64)
            our_mean = part.sums[have, label] / ours
            squared = np.square(our_mean).sum(1)[:, None] + norms - 2 * (our_mean @ mean.T)
            share = ours * counts / (ours + counts)
            total[have] += share * squared - variances[label] * (counts > 0)
            weight[have] += share
        with np.errstate(invalid="ignore"):
            rows[block] = np.sqrt(np.maximum(total / weight, 0))
    return rows


def completed(divergence: np.ndarray) -> np.ndarray:
    """In place: 0 on the diagonal, and the mean for each pair with no class in common."""
    np.fill_diagonal(divergence, np.nan)
    blocks = [divergence[block] for block in _blocks(*divergence.shape)]
    known = sum(np.count_nonzero(~np.isnan(block)) for block in blocks)
    mean = sum(np.nansum(block, dtype=np.float64) for block in blocks) / known if known else 1.0
    for block in blocks:
        block[np.isnan(block)] = mean
    np.fill_diagonal(divergence, 0)
    return divergence
