"""Exact quantiles of values that are spread over the ranks, from summed counts alone."""

import numpy as np

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError

KEY_BITS = 32
# A rounded value keeps so many significant bits, which are about two digits.
ROUNDED_BITS = 7
ROW_COUNT = Label("the number of rows behind a quantile", Content.SIZES)
COUNTS_BELOW = Label("rows at or below a trial quantile", Content.COUNTS)


def quantiles(values: np.ndarray, shares: np.ndarray, world: World) -> np.ndarray:
    """Return, for each column of `values` and each share, the least value that has that share
    of the column at or below it. The result is float32, of shape (columns, shares).

    Each quantile is found by bisection over the bits of a float32. Every rank must call it.
    A quantile is one row's value, so where the aggregator hides small counts, the values are
    rounded first, and the most extreme rows are passed over.
    """
    min_count = world.aggregator.min_count
    without_negative_zero = values.astype(np.float32) + 0.0
    if min_count > 1:
        without_negative_zero = _round_mantissa(without_negative_zero)
    keys = _sortable_bits(without_negative_zero.view(np.int32))
    sorted_columns = np.sort(keys.T).astype(np.int64)

    row_count = world.aggregator.sum(ROW_COUNT, np.array([len(values)]))[0]
    rows_needed = np.ceil(shares * row_count - 1e-9).clip(1)
    if min_count > 1:
        if row_count < min_count:
            raise InputError(
                f"There are fewer than {min_count} training rows, so none can be hidden as "
                "disclosure.min_count asks. Add rows, or lower it."
            )
        outermost = min(min_count, (row_count + 1) // 2)
        rows_needed = rows_needed.clip(outermost, row_count + 1 - outermost)

    shape = (len(sorted_columns), len(shares))
    low = np.full(shape, np.iinfo(np.int32).min)
    high = np.full(shape, np.iinfo(np.int32).max)
    for _ in range(KEY_BITS):
        middle = (low + high) // 2
        own_counts = [
            np.searchsorted(column, trials, side="right")
            for column, trials in zip(sorted_columns, middle, strict=True)
        ]
        enough = world.aggregator.sum(COUNTS_BELOW, np.array(own_counts)) >= rows_needed
        low = np.where(enough, low, middle + 1)
        high = np.where(enough, middle, high)
    return _sortable_bits(high.astype(np.int32)).view(np.float32)


def _round_mantissa(values: np.ndarray) -> np.ndarray:
    mantissas, exponents = np.frexp(values)
    return np.ldexp(np.round(mantissas * 2**ROUNDED_BITS), exponents - ROUNDED_BITS)


def _sortable_bits(bits: np.ndarray) -> np.ndarray:
    """Turn a float32's bits into an integer that sorts as the float does. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
