"""Client statistics under privacy: noisy label counts, and one noisy sum for each class."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.data.features.encoding import Encoding
from aclmpi.models.text import BagOfWords
from aclmpi.planning.statistics import divergences
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.planning.statistics.noisy import NoisySums, noisy_divergence
from aclmpi.privacy.budget import SUMMARIES, SUMMARY_WIDTH
from aclmpi.privacy.vault import Side, Vault
from aclmpi.seeding import stream

# Vectors that are at most this much wider than a summary are summed without being projected.
WIDTH_SLACK = 1.1


class PrivateStatistics(ClientStatistics):
    """Plans from the vault's releases. The federation has no training examples to read."""

    def __init__(self, *, vault: Vault, **arguments: Any) -> None:
        """The other `arguments` are those of `ClientStatistics`."""
        super().__init__(**arguments)
        self._vault = vault
        self._released_sums: NoisySums | None = None

    def gather_divergence(self, name: str) -> np.ndarray:
        """Return a divergence of the noisy releases. Rank 0 has them all, so no row is sent."""
        if name == "label-js":
            counts = self.federation.label_counts
            if self.world.is_root:
                return divergences.fill_gaps(divergences.label_js(counts, counts))
        else:
            sums = self.release_sums()
            assert sums, "the budget has a share for any divergence that a method needs"
            if self.world.is_root:
                return noisy_divergence(sums, name)
        return np.empty((0, 0))

    def keep_profiles(self, method: str, groups: np.ndarray, divergence: str) -> None:
        """Keep nothing, since no client can join a private run."""

    def release_sums(self) -> NoisySums | None:
        """Return each client's noisy class sums. The first call spends their share of the budget.

        Returns None if the budget has no room for sums that would tell anything. Every rank must
        call it.
        """
        if self._released_sums is None and SUMMARIES in self._vault.ledger:
            self._released_sums = self._draw_noisy_sums()
        return self._released_sums

    def _draw_noisy_sums(self) -> NoisySums:
        encoding = self.federation.encoding
        axes = _projection(encoding, self.config.seed)
        statistic = partial(_features_by_stratum, encoding, axes)
        width = encoding.task.stratum_count * axes.shape[1]
        sums = self._vault.noisy_sums_of_clients(
            SUMMARIES, statistic, width, 1.0, side=Side.TRAINING
        )
        assert sums is not None

        # The vault sums over units, and a subject's examples are one unit.
        units_per_example = self._vault.units / self.sizes
        counts = self.federation.label_counts * units_per_example[:, None]
        return NoisySums(
            sums=sums.values.reshape(*counts.shape, -1),
            counts=counts,
            clients=np.ones(len(counts)),
            noise=self._vault.ledger[SUMMARIES].noise,
        )


def _vectors(encoding: Encoding, x: Tensor) -> Tensor:
    """Return raw examples as vectors. An image shrinks to about the width of a summary."""
    x = encoding.prepare(x)
    if encoding.text:
        return BagOfWords(encoding.text)(x)
    if x.ndim == 4:
        _, channels, height, width = x.shape
        side = max(1, math.isqrt(round(WIDTH_SLACK * SUMMARY_WIDTH / channels)))
        x = nn.functional.adaptive_avg_pool2d(x, min(side, height, width))
    return x.flatten(1)


def _projection(encoding: Encoding, seed: int) -> Tensor:
    """Return orthonormal axes (inputs, summary's width): random ones if the vectors are wide."""
    input_count = _vectors(encoding, torch.zeros(1, *encoding.shape)).shape[1]
    if input_count <= WIDTH_SLACK * SUMMARY_WIDTH:
        return torch.eye(input_count)
    drawn = stream(seed, "projection").standard_normal((input_count, SUMMARY_WIDTH))
    axes, _ = np.linalg.qr(drawn)
    return torch.tensor(axes, dtype=torch.float32)


def _features_by_stratum(
    encoding: Encoding, axes: Tensor, x: Tensor, y: Tensor, clients: Tensor
) -> Tensor:
    """Return each example's vector of length 1, in its stratum's part of a row of zeros."""
    task = encoding.task
    features = nn.functional.normalize(_vectors(encoding, x) @ axes.to(x.device), dim=1)
    strata = task.strata(task.encode(y.cpu().numpy()))
    one_hot = torch.eye(task.stratum_count)[strata].to(x.device)
    return (one_hot[..., None] * features[:, None]).flatten(1)
