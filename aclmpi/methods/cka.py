"""Centred kernel alignment, between a representation and a weighted mean of others' kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Stands in for the squared norm of constant features, which would give 0/0.
TINY = 1e-12


def cka(
    features: Tensor, targets: Sequence[Tensor], weights: Sequence[float], kernel: str
) -> Tensor:
    """Return the cosine between the centred kernel of `features` and that of the `targets`.

    `features` and each of `targets` are (examples, any width). The targets' kernel is the mean of
    theirs by `weights`, each first scaled to norm 1. `kernel` is "linear" or "rbf".
    """
    ours = _centre(features)
    theirs = [_centre(target) for target in targets]
    if kernel == "rbf":
        return _cka_of_kernels(ours, theirs, weights, _rbf_kernel)
    examples, width = ours.shape
    their_width = sum(target.shape[1] for target in theirs)
    if examples > max(width, their_width):
        return _cka_of_features(ours, theirs, weights)
    return _cka_of_kernels(ours, theirs, weights, _linear_kernel)


def _cka_of_kernels(
    ours: Tensor, theirs: list[Tensor], weights: Sequence[float], kernel: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return CKA from matrices of (examples, examples)."""
    weighted = [
        weight * _normalise(kernel(target)) for target, weight in zip(theirs, weights, strict=True)
    ]
    their_kernel = torch.stack(weighted).sum(0)
    return (_normalise(kernel(ours)) * _normalise(their_kernel)).sum()


def _cka_of_features(ours: Tensor, theirs: list[Tensor], weights: Sequence[float]) -> Tensor:
    """Return linear CKA from matrices of (width, width), which are smaller for many examples.

    The mean of the kernels is the kernel of the scaled features side by side.
    """
    scaled = []
    for target, weight in zip(theirs, weights, strict=True):
        scale = (weight / _norm(target.T @ target)).sqrt()
        scaled.append(target * scale)
    joined = torch.cat(scaled, 1)
    our_norm = _norm(ours.T @ ours)
    their_norm = _norm(joined.T @ joined)
    return (joined.T @ ours).square().sum() / (our_norm * their_norm)


def _centre(features: Tensor) -> Tensor:
    """Return features with mean 0, and with norm 1 so that fourth powers stay in range."""
    features = features.float() - features[:1].float()  # exact zeros where nothing varies
    return _normalise(features - features.mean(0))


def _norm(matrix: Tensor) -> Tensor:
    return (matrix.square().sum() + TINY).sqrt()


def _normalise(matrix: Tensor) -> Tensor:
    return matrix / _norm(matrix)


def _linear_kernel(features: Tensor) -> Tensor:
    return features @ features.T


def _rbf_kernel(features: Tensor) -> Tensor:
    """Return the centred Gaussian kernel, whose squared bandwidth is the mean squared distance."""
    products = features @ features.T
    norms = products.diagonal()
    distances = norms[:, None] + norms - 2 * products  # their mean is 2/n, as the norm is 1
    kernel = torch.exp(-distances * len(features) / 4)
    return kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()
