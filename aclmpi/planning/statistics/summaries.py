"""What a client tells the others about its examples: for each class, sums of random features."""

import math
from typing import NamedTuple

import numpy as np

FEATURES = 256


class FourierMap(NamedTuple):
    """Random features whose inner product estimates a Gaussian kernel (Rahimi and Recht, 2007)."""

    frequencies: np.ndarray  # (inputs, FEATURES)
    phases: np.ndarray  # (FEATURES,)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the features (examples, FEATURES) of the vectors `x`."""
        angles = x.astype(np.float64) @ self.frequencies + self.phases
        return (math.sqrt(2 / len(self.phases)) * np.cos(angles)).astype(np.float32)


def fourier_map(inputs: int, variance: float, rng: np.random.Generator) -> FourierMap:
    """Draw the features of a kernel whose squared bandwidth is the inputs' total `variance`."""
    bandwidth = math.sqrt(variance or 1)
    frequencies = rng.standard_normal((inputs, FEATURES)) / bandwidth
    phases = rng.uniform(0, 2 * math.pi, FEATURES)
    return FourierMap(frequencies.astype(np.float32), phases.astype(np.float32))


class Summaries(NamedTuple):
    """For each client and class: how many examples it has, and the sums of their features."""

    counts: np.ndarray  # (clients, classes)
    sums: np.ndarray  # (clients, classes, FEATURES)
    squares: np.ndarray  # (clients, classes): the sum of the features' squared norms

    def rows(self, clients: np.ndarray | slice) -> "Summaries":
        """Return the summaries of some clients."""
        return Summaries(self.counts[clients], self.sums[clients], self.squares[clients])

    def without_small_classes(self, min_count: int) -> "Summaries":
        """Return the summaries as if each client lacked the classes that it has too few of."""
        is_shown = self.counts >= min_count
        return Summaries(
            counts=np.where(is_shown, self.counts, 0),
            sums=np.where(is_shown[..., None], self.sums, 0),
            squares=np.where(is_shown, self.squares, 0),
        )


def summarise(
    features: np.ndarray, labels: np.ndarray, clients: np.ndarray, shape: tuple[int, int]
) -> Summaries:
    """Return the summaries of some examples. `shape` is (number of clients, number of classes)."""
    client_count, class_count = shape
    cells = clients * class_count + labels
    cell_count = client_count * class_count
    squared_norms = np.einsum("nd,nd->n", features, features, dtype=np.float64)
    return Summaries(
        counts=np.bincount(cells, minlength=cell_count).reshape(shape),
        sums=sum_by(cells, features, cell_count).reshape(*shape, features.shape[1]),
        squares=np.bincount(cells, squared_norms, cell_count).reshape(shape).astype(np.float64),
    )


def pool_summaries(summaries: Summaries, groups: np.ndarray) -> Summaries:
    """Return the summary that each group would have if it were one client."""
    group_count = int(groups.max()) + 1
    return Summaries(
        counts=sum_by(groups, summaries.counts, group_count),
        sums=sum_by(groups, summaries.sums, group_count),
        squares=sum_by(groups, summaries.squares, group_count),
    )


def sum_by(keys: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Return `count` rows, of which row k is the sum of the `rows` whose key is k."""
    from scipy.sparse import csr_array

    row_shape = rows.shape[1:]
    ones = np.ones(len(keys), rows.dtype)
    adder = csr_array((ones, (keys, np.arange(len(keys)))), shape=(count, len(keys)))
    sums = adder @ rows.reshape(len(keys), math.prod(row_shape))
    return sums.reshape(count, *row_shape)
