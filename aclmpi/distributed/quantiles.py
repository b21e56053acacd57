"""Exact quantiles of values that are spread over the ranks, from summed counts alone."""

import numpy as np

from aclmpi.distributed.world import World


def _ordered(bits: np.ndarray) -> np.ndarray:
    """A float32's bits as an integer that sorts as the float does; also the way back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def quantiles(values: np.ndarray, shares: np.ndarray, world: World) -> np.ndarray:
    """Collective. For each column of `values` and each share, the least value that has that
    share of the column at or below it: (columns, shares), as float32. Found by bisection."""
    keys = np.sort(_ordered((values.astype(np.float32) + 0.0).view(np.int32)).T).astype(np.int64)
    needed = np.ceil(shares * world.sum(np.array([len(values)]))[0] - 1e-9).clip(1)
    low, high = (np.full((len(keys), len(shares)), end) for end in (-(2**31), 2**31 - 1))
    for _ in range(32):
        middle = (low + high) // 2
        counts = [np.searchsorted(*pair, side="right") for pair in zip(keys, middle, strict=True)]
        enough = world.sum(np.array(counts)) >= needed
        low, high = np.where(enough, low, middle + 1), np.where(enough, middle, high)
    return _ordered(high.astype(np.int32)).view(np.float32)
