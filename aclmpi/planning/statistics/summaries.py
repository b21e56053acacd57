"""What a client tells the others: for each class, a count and sums of random features."""

import math
from typing import NamedTuple

import numpy as np

FEATURES = 256


class FourierMap(NamedTuple):
    """Random features whose inner product estimates a Gaussian kernel."""

    frequencies: np.ndarray  # (inputs, FEATURES)
    phases: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        angles = x.astype(np.float64) @ self.frequencies + self.phases
        return (math.sqrt(2 / len(self.phases)) * np.cos(angles)).astype(np.float32)


def fourier_map(inputs: int, variance: float, rng: np.random.Generator) -> FourierMap:
    """The kernel's squared bandwidth is `variance`, the total over the inputs."""
    frequencies = rng.standard_normal((inputs, FEATURES)) / math.sqrt(variance or 1)
    phases = rng.uniform(0, 2 * math.pi, FEATURES)
    return FourierMap(frequencies.astype(np.float32), phases.astype(np.float32))


class Summaries(NamedTuple):
    """Of each client and class: the examples, their features' sum, and their squared norms' sum."""

    counts: np.ndarray  # (clients, classes)
    sums: np.ndarray  # (clients, classes, FEATURES)
    squares: np.ndarray  # (clients, classes)

    def rows(self, index: np.ndarray | slice) -> "Summaries":
        return Summaries(*(part[index] for part in self))


def summarise(
    features: np.ndarray, labels: np.ndarray, clients: np.ndarray, shape: tuple[int, int]
) -> Summaries:
    """`clients` has each example's client, and `shape` is (clients, classes)."""
    cells, size = clients * shape[1] + labels, shape[0] * shape[1]
    norms = np.einsum("nd,nd->n", features, features, dtype=np.float64)
    return Summaries(
        np.bincount(cells, minlength=size).reshape(shape),
        sum_by(cells, features, size).reshape(*shape, features.shape[1]),
        np.bincount(cells, norms, size).reshape(shape).astype(np.float64),
    )


def pooled(summaries: Summaries, groups: np.ndarray) -> Summaries:
    """The summary that each group would have as one client."""
    count = int(groups.max()) + 1
    return Summaries(*(sum_by(groups, part, count) for part in summaries))


def sum_by(keys: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Row k is the sum of the `rows` whose key is k."""
    from scipy.sparse import csr_array

    ones = np.ones(len(keys), rows.dtype)
    adder = csr_array((ones, (keys, np.arange(len(keys)))), shape=(count, len(keys)))
    return (adder @ rows.reshape(len(keys), math.prod(rows.shape[1:]))).reshape(
        count, *rows.shape[1:]
    )
