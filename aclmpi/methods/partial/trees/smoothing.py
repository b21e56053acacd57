"""Each client's shrunken curve, solved for many clients at once. Nothing here talks to a rank.

A client has the terms Z, and targets t whose errors have the precisions W. Its weights b have a
Gaussian prior about 0, with the variances S. With V = W⁻¹ + Z S Zᵀ, their posterior mean is

    b = S Zᵀ V⁻¹ t,    and    V⁻¹ t = W (t − Z b).

Clients of about one size form a batch. A batch inverts a matrix over its rows or over its terms,
whichever are fewer. A row with a precision of 0 gets a fitted value, and has no say in it.
"""

import numpy as np
import torch
from torch import Tensor

from aclmpi.methods.partial.trees.batches import Batch


class _Weighted:
    """A batch's terms under some precisions, with the products that no variance changes."""

    def __init__(self, batch: Batch, precisions: np.ndarray) -> None:
        self.terms = batch.terms
        self.precisions = precisions  # (clients, length)
        self._grams: np.ndarray | None = None  # Zᵀ W Z over all terms, once it has been needed

    def live_grams(self, live: "_LiveTerms") -> np.ndarray:
        """Return each client's Zᵀ W Z over the live terms."""
        if self._grams is None and not live.are_all:
            return _grams(live.terms, self.precisions)
        return self._all_grams()[:, live.places[:, None], live.places]

    def products(self, live: "_LiveTerms") -> tuple[np.ndarray, np.ndarray]:
        """Return the sum of the clients' Zᵀ W Z, and each one's rows of it for the live terms."""
        _, length, width = self.terms.shape
        if length >= width:
            return self._all_grams().sum(0), self._all_grams()[:, live.places]
        # The clients' own matrices would be larger than their terms.
        (total,) = _grams(self.terms.reshape(1, -1, width), self.precisions.reshape(1, -1))
        return total, (live.terms * self.precisions[..., None]).transpose(0, 2, 1) @ self.terms

    def _all_grams(self) -> np.ndarray:
        if self._grams is None:
            self._grams = _grams(self.terms, self.precisions)
        return self._grams


class _LiveTerms:
    """Those of a batch's terms whose variance is not 0."""

    def __init__(self, batch: Batch, places: np.ndarray) -> None:
        self.places = places
        self.are_all = len(places) == batch.terms.shape[2]
        self.terms = batch.terms if self.are_all else batch.terms.take(places, axis=2)


class _OverRows:
    """The posterior of clients that have fewer rows than live terms."""

    def __init__(self, weighted: _Weighted, live: _LiveTerms, variances: np.ndarray) -> None:
        self._terms = weighted.terms
        kernels = (live.terms * variances) @ live.terms.transpose(0, 2, 1)
        self._inverses = _scaled_inverse(kernels, np.sqrt(weighted.precisions))  # V⁻¹
        self._hats = kernels @ self._inverses

    def fit(self, targets: np.ndarray) -> np.ndarray:
        return _times(self._hats, targets)

    def information(self) -> np.ndarray:
        width = self._terms.shape[2]
        weighted = self._inverses @ self._terms
        return self._terms.reshape(-1, width).T @ weighted.reshape(-1, width)


class _OverTerms:
    """The posterior of clients that have more rows than live terms.

    With D² = S and L Lᵀ = I + D Zᵀ W Z D, the covariance of a client's weights is D (L Lᵀ)⁻¹ D.
    """

    def __init__(self, weighted: _Weighted, live: _LiveTerms, variances: np.ndarray) -> None:
        self._weighted = weighted
        self._live = live
        self._deviations = np.sqrt(variances)
        scaled_grams = np.outer(self._deviations, self._deviations) * weighted.live_grams(live)
        factors = np.linalg.cholesky(np.eye(len(variances)) + scaled_grams)
        # PyTorch would copy them for every solve, unless they lie column by column.
        self._factors = torch.from_numpy(factors).mT.contiguous().mT

    def fit(self, targets: np.ndarray) -> np.ndarray:
        terms = self._live.terms
        scores = _times(terms.transpose(0, 2, 1), self._weighted.precisions * targets)
        halfway = self._solve(self._deviations[:, None] * scores[..., None])
        solved = torch.linalg.solve_triangular(self._factors.mT, halfway, upper=True)
        return _times(terms, self._deviations * solved[..., 0].numpy())

    def information(self) -> np.ndarray:
        total, of_live_terms = self._weighted.products(self._live)
        taken = self._solve(self._deviations[:, None] * of_live_terms).flatten(0, 1).numpy()
        return total - taken.T @ taken

    def _solve(self, right_sides: np.ndarray) -> Tensor:
        """Return L⁻¹ times each client's matrix."""
        columns = torch.from_numpy(right_sides)
        return torch.linalg.solve_triangular(self._factors, columns, upper=False)


def _grams(terms: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    scaled = terms * np.sqrt(precisions)[..., None]
    return scaled.transpose(0, 2, 1) @ scaled


def _scaled_inverse(matrices: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return (A + D⁻²)⁻¹ for each matrix A, where D has the `scales`, which may be 0."""
    products = scales[..., :, None] * scales[..., None, :]
    return products * np.linalg.inv(np.eye(matrices.shape[-1]) + products * matrices)


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]


class Smoother:
    """Fits all clients' curves, for fixed precisions of the rows and variances of the weights.

    Only the *live* terms, whose variance is not 0, take any time. What still holds of an `earlier`
    smoother of the same batches is not computed again.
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
        self._places = np.union1d([0], np.flatnonzero(variances))  # so that one term is live

        self._live: list[_LiveTerms]
        if earlier and np.array_equal(earlier._places, self._places):
            self._live = earlier._live
        else:
            self._live = [_LiveTerms(batch, self._places) for batch in batches]
        self._weighted: list[_Weighted]
        if earlier and np.array_equal(earlier.precisions, precisions):
            self._weighted = earlier._weighted
        else:
            padded = np.append(precisions, 0)
            self._weighted = [_Weighted(batch, batch.take(padded)) for batch in batches]

        self._posteriors: list[_OverRows | _OverTerms] = []
        for batch, weighted, live in zip(batches, self._weighted, self._live, strict=True):
            _, length, width = live.terms.shape
            kind = _OverRows if length < width else _OverTerms
            of_terms = variances[self._places] * batch.has_own_weights
            self._posteriors.append(kind(weighted, live, of_terms))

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
        for batch, live in zip(self._batches, self._live, strict=True):
            if batch.has_own_weights:
                scores = _times(live.terms.transpose(0, 2, 1), batch.take(padded))
                weights[batch.clients[:, None], live.places] = self.variances[live.places] * scores
        return weights

    def information(self) -> np.ndarray:
        """Return the sums of Zᵀ V⁻¹ Z, over the clients without own weights and over those with."""
        width = len(self.variances)
        sums = np.zeros((2, width, width))
        for batch, posterior in zip(self._batches, self._posteriors, strict=True):
            sums[int(batch.has_own_weights)] += posterior.information()
        return sums


def evaluate_curves(batches: list[Batch], weights: np.ndarray, row_count: int) -> np.ndarray:
    """Return Z b for each row, where `weights` is (terms,) for all, or (clients, terms)."""
    values = np.zeros(row_count + 1)
    for batch in batches:
        of_clients = weights if weights.ndim == 1 else weights[batch.clients]
        values[batch.rows] = _times(batch.terms, of_clients)
    return values[:-1]
