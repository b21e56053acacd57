"""The quantile bins of the inputs, which members may use to encode a column piece by piece."""

from itertools import pairwise

import numpy as np

from aclmpi.distributed.quantiles import quantiles
from aclmpi.distributed.world import World

MIN_BIN_WIDTH = 1e-4  # in standard deviations


def quantile_bins(x: np.ndarray, world: World) -> np.ndarray:
    """Return a row of column, start and end for each bin, over the rows `x` of all ranks.

    A column that would have only one bin gets none. Every rank must call it.
    """
    shares = np.linspace(0, 1, _bins_per_column(x.shape[1]) + 1)
    bins = []
    for column, knots in enumerate(quantiles(x, shares, world)):
        distinct_knots = knots[np.diff(knots, prepend=-np.inf) > MIN_BIN_WIDTH]
        if len(distinct_knots) > 2:
            bins += [(column, start, end) for start, end in pairwise(distinct_knots)]
    return np.array(bins, np.float32).reshape(-1, 3)


def _bins_per_column(column_count: int) -> int:
    """Return fewer bins for a wider table, whose encoding would else grow too large."""
    if column_count <= 30:
        return 16
    if column_count <= 60:
        return 8
    return 4
