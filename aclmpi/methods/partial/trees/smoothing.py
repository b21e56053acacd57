"""Each client's shrunken curve, solved for many clients at once. Nothing here talks to a rank.

A client has the terms Z, and targets t whose errors have the precisions W. Its weights b have a
Gaussian prior about 0, with the variances S. With V = W⁻¹ + Z S Zᵀ, their posterior mean is

    b = S Zᵀ V⁻¹ t,    and    V⁻¹ t = W (t − Z b).

Clients of about one size form a batch. A batch inverts a matrix over its rows or over its terms,
whichever are fewer. A row with a precision of 0 gets a fitted value, and has no say in it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

# A batch's clients are padded to one length. Each length is about this many times the last.
LENGTH_GROWTH = 1.2
# A batch has about so many values of the terms at most, which bounds the temporary arrays.
BATCH_VALUES = 2**21


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Clients of about one size."""

    clients: np.ndarray
    rows: np.ndarray  # (clients, length): places among the rank's rows, or −1 for padding
    terms: np.ndarray  # (clients, length, terms)
    has_own_weights: bool  # if not, all its rows stand as one client, whose weights stay 0

    def take(self, padded: np.ndarray) -> np.ndarray:
        """Return its rows' values, from those of all rows followed by one for the padding."""
        return padded[self.rows]


def make_batches(
    terms: np.ndarray, clients: np.ndarray, has_own_weights: np.ndarray
) -> list[Batch]:
    """Return the batches of some rows, in which each client's are adjacent.

    `terms` is (rows, terms), `clients` has each row's, and `has_own_weights` is by client.
    """
    batches = []
    for members, rows in _rows_by_length(clients, has_own_weights, width=terms.shape[1]):
        of_rows = terms[rows].astype(np.float64)
        batches.append(Batch(clients=members, rows=rows, terms=of_rows, has_own_weights=True))

    others = np.flatnonzero(~has_own_weights[clients])[None]
    if others.size:
        of_rows = terms[others].astype(np.float64)
        batches.append(
            Batch(clients=clients[others[:, 0]], rows=others, terms=of_rows, has_own_weights=False)
        )
    return batches


def _rows_by_length(
    clients: np.ndarray, has_own_weights: np.ndarray, *, width: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some clients that have own weights and about one size, and their padded rows."""
    present, starts, sizes = np.unique(clients, return_index=True, return_counts=True)
    classes = np.ceil(np.log(sizes) / np.log(LENGTH_GROWTH))
    is_wanted = has_own_weights[present]
    for size_class in np.unique(classes[is_wanted]):
        alike = np.flatnonzero(is_wanted & (classes == size_class))
        offsets = np.arange(sizes[alike].max())
        batch_count = 1 + len(alike) * len(offsets) * width // BATCH_VALUES
        for members in np.array_split(alike, min(batch_count, len(alike))):
            is_real = offsets < sizes[members, None]
            yield present[members], np.where(is_real, starts[members, None] + offsets, -1)


class _OverRows:
    """The posterior of clients that have fewer rows than live terms."""

    def __init__(self, terms: np.ndarray, precisions: np.ndarray, variances: np.ndarray) -> None:
        kernels = (terms * variances) @ terms.transpose(0, 2, 1)
        self._inverses = _scaled_inverse(kernels, np.sqrt(precisions))  # V⁻¹
        self._hats = kernels @ self._inverses

    def fit(self, targets: np.ndarray) -> np.ndarray:
        return _times(self._hats, targets)

    def information(self, all_terms: np.ndarray) -> np.ndarray:
        width = all_terms.shape[2]
        weighted = self._inverses @ all_terms
        return all_terms.reshape(-1, width).T @ weighted.reshape(-1, width)


class _OverTerms:
    """The posterior of clients that have more rows than live terms.

    With D² = S and L Lᵀ = I + D Zᵀ W Z D, the covariance of a client's weights is D (L Lᵀ)⁻¹ D.
    """

    def __init__(self, terms: np.ndarray, precisions: np.ndarray, variances: np.ndarray) -> None:
        self._terms = terms
        self._precisions = precisions
        self._deviations = np.sqrt(variances)
        scaled = terms * np.sqrt(precisions)[..., None]
        self._grams = scaled.transpose(0, 2, 1) @ scaled
        products = np.outer(self._deviations, self._deviations)
        factors = np.linalg.cholesky(np.eye(len(variances)) + products * self._grams)
        self._factors = torch.from_numpy(factors)

    def fit(self, targets: np.ndarray) -> np.ndarray:
        scores = _times(self._terms.transpose(0, 2, 1), self._precisions * targets)
        scaled = torch.from_numpy(self._deviations * scores)[..., None]
        solved = torch.cholesky_solve(scaled, self._factors)[..., 0].numpy()
        return _times(self._terms, self._deviations * solved)

    def information(self, all_terms: np.ndarray) -> np.ndarray:
        width = all_terms.shape[2]
        if width == self._terms.shape[2]:
            total = self._grams.sum(0)
            with_live = self._grams
        else:
            scaled = (all_terms * np.sqrt(self._precisions)[..., None]).reshape(-1, width)
            total = scaled.T @ scaled
            with_live = (self._terms * self._precisions[..., None]).transpose(0, 2, 1) @ all_terms
        right_sides = torch.from_numpy(self._deviations[:, None] * with_live)
        taken = torch.linalg.solve_triangular(self._factors, right_sides, upper=False)
        taken_by_all = taken.reshape(-1, width).numpy()
        return total - taken_by_all.T @ taken_by_all


def _scaled_inverse(matrices: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return (A + D⁻²)⁻¹ for each matrix A, where D has the `scales`, which may be 0."""
    products = scales[..., :, None] * scales[..., None, :]
    return products * np.linalg.inv(np.eye(matrices.shape[-1]) + products * matrices)


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]


class Smoother:
    """Fits all clients' curves, for fixed precisions of the rows and variances of the weights.

    Only the *live* terms, whose variance is not 0, take any time. An `earlier` smoother of the
    same batches saves picking them out again.
    """

    def __init__(
        self,
        batches: list[Batch],
        precisions: np.ndarray,
        variances: np.ndarray,
        *,
        earlier: "Smoother | None" = None,
    ) -> None:
        self._batches = batches
        self.precisions = precisions
        self.variances = variances
        self._live = np.union1d([0], np.flatnonzero(variances))  # so that there is always one
        self._live_terms: list[np.ndarray]
        if earlier and np.array_equal(earlier._live, self._live):
            self._live_terms = earlier._live_terms
        elif len(self._live) == len(variances):
            self._live_terms = [batch.terms for batch in batches]
        else:
            self._live_terms = [batch.terms.take(self._live, axis=2) for batch in batches]

        padded = np.append(precisions, 0)
        self._posteriors: list[_OverRows | _OverTerms] = []
        for batch, terms in zip(batches, self._live_terms, strict=True):
            _, length, width = terms.shape
            kind = _OverRows if length < width else _OverTerms
            of_terms = variances[self._live] * batch.has_own_weights
            self._posteriors.append(kind(terms, batch.take(padded), of_terms))

    def fit(self, targets: np.ndarray) -> np.ndarray:
        """Return Z b for each row."""
        padded = np.append(targets, 0)
        fitted = np.zeros_like(padded)
        for batch, posterior in zip(self._batches, self._posteriors, strict=True):
            if batch.has_own_weights:
                fitted[batch.rows] = posterior.fit(batch.take(padded))
        return fitted[:-1]

    def total_scores(self, residuals: np.ndarray) -> np.ndarray:
        """Return the sum of the clients' Zᵀ V⁻¹ t, given the `residuals` t − Z b."""
        padded = np.append(self.precisions * residuals, 0)
        scores = np.zeros(len(self.variances))
        for batch in self._batches:
            scores += batch.take(padded).ravel() @ batch.terms.reshape(-1, len(scores))
        return scores

    def weights(self, residuals: np.ndarray, client_count: int) -> np.ndarray:
        """Return b for each client, given the `residuals` t − Z b. It is 0 for one without rows."""
        padded = np.append(self.precisions * residuals, 0)
        weights = np.zeros((client_count, len(self.variances)))
        for batch, terms in zip(self._batches, self._live_terms, strict=True):
            if batch.has_own_weights:
                scores = _times(terms.transpose(0, 2, 1), batch.take(padded))
                weights[batch.clients[:, None], self._live] = self.variances[self._live] * scores
        return weights

    def information(self) -> np.ndarray:
        """Return the sums of Zᵀ V⁻¹ Z, over the clients without own weights and over those with."""
        width = len(self.variances)
        sums = np.zeros((2, width, width))
        for batch, posterior in zip(self._batches, self._posteriors, strict=True):
            sums[int(batch.has_own_weights)] += posterior.information(batch.terms)
        return sums


def evaluate_curves(batches: list[Batch], weights: np.ndarray, row_count: int) -> np.ndarray:
    """Return Z b for each row, where `weights` is (terms,) for all, or (clients, terms)."""
    values = np.zeros(row_count + 1)
    for batch in batches:
        of_clients = weights if weights.ndim == 1 else weights[batch.clients]
        values[batch.rows] = _times(batch.terms, of_clients)
    return values[:-1]
