"""Centred kernel alignment, between a representation and a weighted mean of others' kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Stands in for the norm of constant features, which would give 0/0.
TINY = 1e-12


def _centred(features: Tensor) -> Tensor:
    """Also scaled to norm 1, which CKA ignores and which keeps fourth powers in range."""
    features = features.float() - features[:1].float()  # exact zeros where nothing varies
    features = features - features.mean(0)
    return features / (features.square().sum() + TINY).sqrt()


def _unit(matrix: Tensor) -> Tensor:
    return matrix / (matrix.square().sum() + TINY).sqrt()


def _rbf(features: Tensor) -> Tensor:
    """The centred Gaussian kernel, whose squared bandwidth is the mean squared distance."""
    products = features @ features.T
    norms = products.diagonal()
    distances = norms[:, None] + norms - 2 * products  # their mean is 2/n, as the norm is 1
    kernel = torch.exp(-distances * len(features) / 4)
    return kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()


def cka(
    features: Tensor, targets: Sequence[Tensor], weights: Sequence[float], kernel: str
) -> Tensor:
    """`features` and each of `targets` are (examples, any width).

    The target kernel is the mean of theirs, by `weights`, each first scaled to norm 1.
    """
    ours, theirs = _centred(features), [_centred(target) for target in targets]
    if kernel == "linear" and len(ours) > max(ours.shape[1], sum(t.shape[1] for t in theirs)):
        # The mean of the kernels is the kernel of the scaled features side by side.
        scales = [
            (w / ((t.T @ t).square().sum() + TINY).sqrt()).sqrt()
            for t, w in zip(theirs, weights, strict=True)
        ]
        joined = torch.cat([t * scale for t, scale in zip(theirs, scales, strict=True)], 1)
        norms = [((z.T @ z).square().sum() + TINY).sqrt() for z in (ours, joined)]
        return (joined.T @ ours).square().sum() / (norms[0] * norms[1])
    gram = _rbf if kernel == "rbf" else lambda z: z @ z.T
    target = torch.stack([w * _unit(gram(t)) for t, w in zip(theirs, weights, strict=True)]).sum(0)
    return (_unit(gram(ours)) * _unit(target)).sum()
