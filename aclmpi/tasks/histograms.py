"""Scores from histograms, for runs in which no example's record may leave its client.

Each example spreads a weight of 1 over a histogram's cells, and a metric is a function of the
cells' shares. A histogram can be summed over clients, and noise can be added to it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

# From shares of shape (..., cells), which noise may have made negative, to values (...).
FromShares = Callable[[np.ndarray], np.ndarray]

# Where nothing is to be clipped, the last knot of a mean lies here.
FAR_AWAY = 1e12
BLOCK_ROWS = 1024


@dataclass(frozen=True, kw_only=True)
class ScoreHistogram:
    """One histogram of test examples, and the metrics that follow from it, by name."""

    cell_count: int
    # From records to weights of shape (examples, cells). Row i depends on record i alone.
    weights: Callable[[np.ndarray], np.ndarray]
    metrics: Mapping[str, FromShares]


def one_hot(cells: np.ndarray, cell_count: int) -> np.ndarray:
    """Return the weights of examples that each lie wholly in one cell."""
    weights = np.zeros((len(cells), cell_count))
    weights[np.arange(len(cells)), cells] = 1
    return weights


def mean_histogram(
    metric: str,
    values: Callable[[np.ndarray], np.ndarray],
    knots: Sequence[float] | np.ndarray,
    finish: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> ScoreHistogram:
    """Return the histogram for a metric that is `finish` of the mean of some `values`.

    A value divides its weight between the two knots around it, which keeps the mean exact.
    Values beyond the outer knots are clipped to them.
    """
    points = np.array(knots, np.float64)

    def weights(records: np.ndarray) -> np.ndarray:
        own = values(records).astype(np.float64)
        return np.column_stack([np.interp(own, points, peak) for peak in np.eye(len(points))])

    return ScoreHistogram(
        cell_count=len(points),
        weights=weights,
        metrics={metric: lambda shares: finish(shares @ points)},
    )


def share_ranked_higher(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the pairs with one example from each of two histograms, whose last axis is a score.

    Return the weight of those in which the first has the higher score, with ties as half, and
    the weight of all.
    """
    lower_or_tied = np.cumsum(second, -1) - second / 2
    return (first * lower_or_tied).sum(-1), first.sum(-1) * second.sum(-1)


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Return `part` over `whole`, and NaN where noise or chance has left no whole."""
    return part / np.where(whole > 0, whole, np.nan)


def pooled_values(histograms: Sequence[ScoreHistogram], sums: np.ndarray) -> dict[str, float]:
    """Return each metric that has a value, from exact `summed_weights`."""
    values = {}
    for histogram, counts in zip(histograms, split_cells(histograms, sums), strict=True):
        shares = ratio(counts, counts.sum())
        for name, from_shares in histogram.metrics.items():
            value = float(from_shares(shares))
            if np.isfinite(value):
                values[name] = value
    return values


def summed_weights(histograms: Sequence[ScoreHistogram], records: np.ndarray) -> np.ndarray:
    """Return the sums of `all_weights` over the records, which are taken a block at a time."""
    sums = np.zeros(sum(histogram.cell_count for histogram in histograms))
    for start in range(0, len(records), BLOCK_ROWS):
        sums += all_weights(histograms, records[start : start + BLOCK_ROWS]).sum(0)
    return sums


def all_weights(histograms: Sequence[ScoreHistogram], records: np.ndarray) -> np.ndarray:
    """Return the records' weights in all the histograms, side by side."""
    return np.hstack([histogram.weights(records) for histogram in histograms])


def split_cells(histograms: Sequence[ScoreHistogram], cells: np.ndarray) -> list[np.ndarray]:
    """Return each histogram's part of the last axis of `all_weights`, or of its sums."""
    ends = np.cumsum([histogram.cell_count for histogram in histograms])
    return np.split(cells, ends[:-1], axis=-1)
