"""Hiding counts that are small enough to point at single rows."""

import numpy as np


def round_small_counts(counts: np.ndarray, min_count: int) -> np.ndarray:
    """Return the counts with each one below `min_count` rounded to 0 or to `min_count`."""
    rounded = np.where(2 * counts > min_count, min_count, 0)
    return np.where(counts < min_count, rounded, counts).astype(counts.dtype)


def merge_small_bins(histogram: np.ndarray, min_count: int) -> np.ndarray:
    """Return a histogram in which every bin holds nothing, or at least `min_count`.

    Counts move up to the first bin at which enough have gathered, so a quantile can only rise.
    What is left at the top joins the last bin that was filled, since the largest values are
    single rows'. A histogram of fewer than `min_count` values becomes empty.
    """
    merged = np.zeros_like(histogram)
    gathered = 0
    for place in np.flatnonzero(histogram):
        gathered += histogram[place]
        if gathered >= min_count:
            merged[place] = gathered
            gathered = 0
    filled = np.flatnonzero(merged)
    if len(filled):
        merged[filled[-1]] += gathered
    return merged
