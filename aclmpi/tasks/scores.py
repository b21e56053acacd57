"""From which test examples were right, to accuracies and to gains with their intervals."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Z_95 = 1.959964


class Gains(NamedTuple):
    """Differences in accuracy, with 95% intervals. NaN for a client without test examples."""

    gain: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_and_spread(accuracies: Sequence[float]) -> str:
    """In percent, with the standard deviation if there are several."""
    spread = f" ± {100 * statistics.stdev(accuracies):.1f}" if len(accuracies) > 1 else ""
    return f"{100 * statistics.mean(accuracies):.1f}{spread}"


def per_client(values: np.ndarray, test_sizes: np.ndarray) -> np.ndarray:
    """Each client's mean of `values`, which has all test examples in order of client."""
    clients = np.repeat(np.arange(len(test_sizes)), test_sizes)
    with np.errstate(invalid="ignore"):
        return np.bincount(clients, values, len(test_sizes)) / test_sizes


def paired_gains(hits: np.ndarray, baseline: np.ndarray, test_sizes: np.ndarray) -> Gains:
    """Each client's gain on the same examples, by Bonett and Price's adjusted Wald interval.

    It adds one example to each kind of disagreement, so few examples give a wide interval even
    when the two methods agree on all of them.
    """
    won, lost = per_client(hits & ~baseline, test_sizes), per_client(~hits & baseline, test_sizes)
    up, down = ((share * test_sizes + 1) / (test_sizes + 2) for share in (won, lost))
    margin = Z_95 * np.sqrt((up + down - (up - down) ** 2) / (test_sizes + 2))
    return Gains(won - lost, (up - down - margin).clip(-1), (up - down + margin).clip(max=1))


def mean_gain(
    hits: np.ndarray, baseline: np.ndarray, test_sizes: np.ndarray
) -> tuple[float, float]:
    """The gain in the mean over these clients, and the half-width of its 95% interval."""
    change = hits.astype(np.float64) - baseline
    scored = test_sizes > 0
    mean, square = (per_client(change**power, test_sizes)[scored] for power in (1, 2))
    sizes = test_sizes[scored]
    variances = np.where(sizes > 1, (square - mean**2) / np.maximum(sizes - 1, 1), square)
    return float(mean.mean()), float(Z_95 * np.sqrt(variances.sum()) / scored.sum())
