"""Judging a plan without training a network: a cross-validated linear discriminant.

A model is the class means of its weighted clients, in a space whitened by the spread within
clients' classes. It needs only sums, so each rank passes its own examples and `total`, the
function that adds an array over the ranks. Every rank must make the same calls.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from aclmpi.planning.statistics.summaries import sum_by

FOLDS = 4
SHRINKAGE = 0.1
TEMPERATURES = (1.0, 2.0, 4.0, 8.0)
BLOCK_ENTRIES = 2**22


class Sample(NamedTuple):
    """A rank's examples, in order of client."""

    features: np.ndarray
    labels: np.ndarray
    clients: np.ndarray
    folds: np.ndarray


class Difference(NamedTuple):
    mean: np.ndarray
    error: np.ndarray


class _Fold(NamedTuple):
    held: np.ndarray  # the examples that it scores
    points: np.ndarray  # their whitened features
    counts: np.ndarray  # of the other examples, in each cell (a client's class)
    sums: np.ndarray
    spread: float  # the variance of a true class mean, in each direction


class Proxy:
    def __init__(
        self,
        sample: Sample,
        clients: int,
        classes: int,
        total: Callable[[np.ndarray], np.ndarray] = lambda array: array,
    ) -> None:
        self.sample, self.clients, self.classes, self.total = sample, clients, classes, total
        cells, self._cell = np.unique(sample.clients * classes + sample.labels, return_inverse=True)
        self._cell_client, self._cell_label = np.divmod(cells, classes)
        self.sizes = total(np.bincount(sample.clients, minlength=clients))
        self._folds = [self._fold(number) for number in range(FOLDS)]

    def losses(self, groups: np.ndarray, weights: csr_array) -> dict[bool, np.ndarray]:
        """The held-out Brier loss of this rank's examples, without and with the label prior."""
        found = np.zeros((2, len(TEMPERATURES), len(self.sample.labels)))
        # A model of one client's own data is computed where that client is.
        first = weights.indices[weights.indptr[:-1]]
        alone = (np.diff(weights.indptr) == 1) & (np.bincount(groups) == 1)
        alone &= groups[first] == np.arange(len(first))
        per_example = csr_array(weights.multiply(1 / self.sizes))
        for fold in self._folds:
            evidence, base = np.zeros((2, len(fold.held), self.classes))
            models = groups[self.sample.clients[fold.held]]
            for block, statistics in self._models(fold, per_example, alone):
                inside = np.flatnonzero(np.isin(models, block))
                inside = inside[np.argsort(models[inside], kind="stable")]
                ends = np.searchsorted(models[inside], block, side="right")
                offsets, slopes, frequencies = _discriminants(*statistics, fold.spread)
                for k, rows in enumerate(np.split(inside, ends[:-1])):
                    evidence[rows] = fold.points[rows] @ slopes[k].T + offsets[k]
                    base[rows] = frequencies[k]
            labels = self.sample.labels[fold.held]
            for with_prior, prior in enumerate((base, self._own_priors(fold))):
                for t, temperature in enumerate(TEMPERATURES):
                    found[with_prior, t, fold.held] = _brier(evidence / temperature + prior, labels)
        means = self.total(found @ (1 / self.sizes[self.sample.clients]))
        return {bool(p): found[p, means[p].round(9).argmin()] for p in range(2)}

    def score(self, losses: np.ndarray) -> float:
        """The mean over clients, rounded so that the order of the sums cannot show."""
        return round(float(self.by_client(losses).mean.mean()), 9)

    def by_client(self, values: np.ndarray) -> Difference:
        """Each client's mean of `values`, one for each example, and its standard error."""
        powers = [np.bincount(self.sample.clients, values**p, self.clients) for p in (1, 2)]
        mean, square = self.total(np.array(powers, np.float64)) / self.sizes
        variance = (square - mean**2).clip(0) / np.maximum(self.sizes - 1, 1)
        return Difference(mean, np.sqrt(variance))

    def _fold(self, number: int) -> _Fold:
        features, cells = self.sample.features, len(self._cell_client)
        held, rest = (np.flatnonzero((self.sample.folds == number) == side) for side in (1, 0))
        width = features.shape[1]
        counts = np.bincount(self._cell[rest], minlength=cells).astype(np.float64)
        sums = sum_by(self._cell[rest], features[rest], cells).astype(np.float64)
        scaled = sums / np.sqrt(np.maximum(counts, 1))[:, None]
        second = np.zeros((width, width))
        for start in range(0, len(rest), 8192):
            block = features[rest[start : start + 8192]].astype(np.float64)
            second += block.T @ block
        second, between = self.total(np.stack([second, scaled.T @ scaled]))
        examples, filled = self.total(np.array([counts.sum(), np.count_nonzero(counts)]))
        centre = self.total(sums.sum(0)) / max(examples, 1)
        overall = second / max(examples, 1) - np.outer(centre, centre)
        # The overall covariance stands in where too few classes have two examples in a client.
        within = (second - between + 10 * overall) / (examples - filled + 10)
        shrinkage = max(SHRINKAGE, width / (width + examples - filled))
        level = max(np.trace(within) / width, 1e-5)
        within = (1 - shrinkage) * within + shrinkage * level * np.eye(width)
        whiten = np.linalg.inv(np.linalg.cholesky(within)).T
        signal = np.einsum(
            "ij,ij->", whiten, (overall - (second - between) / max(examples, 1)) @ whiten
        )
        return _Fold(
            held,
            (features[held] - centre) @ whiten,
            counts,
            (sums - counts[:, None] * centre) @ whiten,
            max(signal / width - filled / max(examples, 1) / 2, 1e-3),
        )

    def _models(
        self, fold: _Fold, per_example: csr_array, alone: np.ndarray
    ) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, np.ndarray, np.ndarray]]]:
        """Blocks of models, and for each class Σw, Σw² and Σw·features over its examples."""
        width = fold.sums.shape[1]
        length = max(1, BLOCK_ENTRIES // (self.classes * width))
        here = np.isin(per_example.indices[per_example.indptr[:-1]], self._cell_client)
        for shared, models in (
            (True, np.flatnonzero(~alone)),
            (False, np.flatnonzero(alone & here)),
        ):
            for start in range(0, len(models), length):
                block = models[start : start + length]
                cells = per_example[block][:, self._cell_client].tocoo()
                places = (cells.row * self.classes + self._cell_label[cells.col], cells.col)
                shape = (len(block) * self.classes, len(self._cell_client))
                adder = csr_array((cells.data, places), shape=shape)
                parts = [adder @ fold.counts, adder.power(2) @ fold.counts, adder @ fold.sums]
                mass, squares, sums = (self.total(part) if shared else part for part in parts)
                by_class = (len(block), self.classes)
                yield (
                    block,
                    (
                        mass.reshape(by_class),
                        squares.reshape(by_class),
                        sums.reshape(*by_class, -1),
                    ),
                )

    def _own_priors(self, fold: _Fold) -> np.ndarray:
        counts = np.zeros((self.clients, self.classes))
        counts[self._cell_client, self._cell_label] = fold.counts
        return np.log(counts[self.sample.clients[fold.held]] + 0.5)


def _discriminants(
    mass: np.ndarray, squares: np.ndarray, sums: np.ndarray, spread: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Offsets, slopes and log class frequencies. A mean of few examples is shrunk towards 0."""
    examples = mass**2 / np.maximum(squares, 1e-300)
    kept = examples * spread / (1 + examples * spread)
    slopes = sums * (kept / np.maximum(mass, 1e-300))[..., None]
    offsets = -np.einsum("kcd,kcd->kc", slopes, slopes) / 2
    whole = mass.sum(1, keepdims=True) / np.maximum(squares.sum(1, keepdims=True), 1e-300)
    return offsets, slopes, np.log(mass * whole + 0.5)


def _brier(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(1, keepdims=True, initial=-np.inf))
    probabilities = odds / odds.sum(1, keepdims=True)
    return np.square(probabilities).sum(1) - 2 * probabilities[np.arange(len(labels)), labels] + 1
