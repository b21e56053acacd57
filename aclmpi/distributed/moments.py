"""The one standardiser: the mean and deviation of values that are spread over the ranks.

The last digits of a sum depend on the order of its terms, and so on the rank count. Both ways
to read the result therefore round it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World

BLOCK_VALUES = 2**20
# A column is constant if its deviation is at most this share of its mean.
CONSTANT_IN_FLOAT32 = 1e-7
CONSTANT_IN_FLOAT64 = 1e-12
# A rounded scale keeps so many digits after the first digit of the deviation.
KEPT_DIGITS = 6

VALUE_COUNT = Label("the number of values behind a column's scale", Content.SIZES)
COLUMN_SUMS = Label("sums and sums of squares of each column", Content.STATISTIC)
ROUNDED_MOMENTS = Label("each column's rounded mean and deviation at each client", Content.SCHEMA)


class Scale(NamedTuple):
    """What standardises one column. A constant column has a `std` of 1."""

    mean: float
    std: float
    is_constant: bool


@dataclass(frozen=True)
class Moments:
    """The mean and the standard deviation of each column, in float64, over `count` rows."""

    count: int
    mean: np.ndarray
    std: np.ndarray

    def as_float32(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and deviations of a model's inputs. A constant one's deviation is 1."""
        is_constant = self.std <= CONSTANT_IN_FLOAT32 * np.abs(self.mean)
        std = np.where(is_constant, 1, self.std)
        return self.mean.astype(np.float32), std.astype(np.float32)

    def scale_of(self, column: int) -> Scale:
        """Return one column's scale, with as many digits as its deviation makes meaningful."""
        mean = float(self.mean[column])
        std = float(self.std[column])
        is_constant = std <= CONSTANT_IN_FLOAT64 * abs(mean)
        if is_constant:
            std = 1.0
        digits = KEPT_DIGITS - int(np.floor(np.log10(std)))
        return Scale(round(mean, digits), round(std, digits), is_constant)


def pooled_moments(values: np.ndarray, world: World) -> Moments:
    """Return the moments of all ranks' `values`, of shape (rows, columns). Every rank must call it.

    It works in blocks, so that the values are never copied whole to float64.
    """
    column_count = values.shape[1]
    block_rows = max(1, BLOCK_VALUES // column_count)
    blocks = [values[start : start + block_rows] for start in range(0, len(values), block_rows)]
    return moments_of_blocks(lambda: blocks, column_count, world)


def moments_of_blocks(
    read_blocks: Callable[[], Iterable[np.ndarray]], column_count: int, world: World
) -> Moments:
    """Return what `pooled_moments` does, of values that come some rows at a time.

    It takes two passes, so that a large mean costs no precision. Every rank must call it.
    """
    own_count = 0
    sums = np.zeros(column_count)
    for block in read_blocks():
        own_count += len(block)
        sums += block.sum(0, dtype=np.float64)
    count = int(world.aggregator.sum(VALUE_COUNT, np.array([own_count]))[0])
    mean = world.aggregator.sum(COLUMN_SUMS, sums) / max(count, 1)

    squares = np.zeros(column_count)
    for block in read_blocks():
        squares += np.square(block - mean).sum(0)
    std = np.sqrt(world.aggregator.sum(COLUMN_SUMS, squares) / max(count, 1))
    return Moments(count, mean, std)


def moments_without_sizes(clients: Sequence[np.ndarray], width: int, world: World) -> Moments:
    """Return moments in which every client counts the same. Every rank must call it.

    `clients` has the values of each of this rank's, of shape (rows, `width`). Each one's moments
    are rounded before they are used, since their last digits would tell its number of rows.
    The result's `count` is that of the clients.
    """
    rounded = [_rounded_moments(values) for values in clients if len(values)]
    means = np.array([mean for mean, _ in rounded]).reshape(-1, width)
    stds = np.array([std for _, std in rounded]).reshape(-1, width)
    count = int(world.aggregator.sum(ROUNDED_MOMENTS, np.array([len(rounded)]))[0])
    mean = world.aggregator.sum(ROUNDED_MOMENTS, means.sum(0)) / max(count, 1)
    squares = (np.square(stds) + np.square(means - mean)).sum(0)
    std = np.sqrt(world.aggregator.sum(ROUNDED_MOMENTS, squares) / max(count, 1))
    return Moments(count, mean, std)


def _rounded_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and deviation, to the second digit of that deviation.

    A constant column keeps two digits of its value.
    """
    mean = values.mean(0, dtype=np.float64)
    std = values.std(0, dtype=np.float64)
    size = np.where(std > CONSTANT_IN_FLOAT32 * np.abs(mean), std, np.abs(mean))
    step = 10 ** (np.floor(np.log10(np.where(size > 0, size, 1))) - 1)
    return np.round(mean / step) * step, np.round(std / step) * step
