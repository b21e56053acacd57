"""Client statistics under privacy: noisy label counts, and one noisy sum for each class."""

import copy
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.models.text import BagOfWords
from aclmpi.planning.grouping.modularity import numbered
from aclmpi.planning.statistics import divergences
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.privacy.budget import SUMMARIES, SUMMARY_WIDTH
from aclmpi.privacy.vault import Vault
from aclmpi.seeding import stream

# Two groups stay apart if their classes differ, between them, by this much of what the classes
# differ within one; reversed labels give 4, and shuffled ones 2.
MIN_CONFLICT = 0.7
# And by this many times what the best split of pure noise would show.
MIN_EVIDENCE = 1.3


class Sums(NamedTuple):
    """Of some groups of clients: each class's sum of features of length 1."""

    sums: np.ndarray  # (groups, classes, width)
    counts: np.ndarray  # (groups, classes)
    clients: np.ndarray  # (groups,): how many added their noise
    noise: float

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """And the variance of each of their numbers, from sampling and from noise."""
        counts = self.counts.clip(1e-3)
        noise = self.clients[:, None] * self.noise**2 / counts**2
        return self.sums / counts[..., None], noise + 1 / counts / self.sums.shape[2]


def contrasts(found: Sums, one: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Between one group and each: χ² of how they tell the classes apart, its freedom, and χ² of
    what they have in common. Moving all of a group's inputs alike changes none of these."""
    means, variances = found.means()
    weights = ((found.counts[one] >= 1) & (found.counts >= 1)) / (variances[one] + variances)

    def squares(values: np.ndarray) -> np.ndarray:
        centre = np.einsum("gc,gcd->gd", weights, values) / weights.sum(1).clip(1e-300)[:, None]
        return np.einsum("gc,gcd->g", weights, np.square(values - centre[:, None]))

    freedom = (np.count_nonzero(weights, 1) - 1).clip(0) * means.shape[2]
    return squares(means[one] - means), freedom, squares((means[one] + means) / 2)


def noisy_groups(found: Sums) -> np.ndarray:
    """Merge the two most alike groups that do not conflict, for as long as there are any."""
    found = copy.deepcopy(found)
    groups = np.arange(len(found.sums))

    def distances(one: int) -> np.ndarray:
        apart, freedom, common = contrasts(found, one)
        excess, effects = apart - freedom, common - freedom / 2 + apart / 4
        chance = (np.sqrt(freedom) + np.sqrt(found.clients[one] + found.clients) + 1) ** 2
        conflict = (apart > MIN_EVIDENCE * chance) & (excess > MIN_CONFLICT * effects)
        # Clear likeness goes first, so that a noisy client cannot bridge two groups.
        margin = 3 * np.sqrt(2 * freedom + 1)
        unlike = (excess + margin) / (effects.clip(0) + margin)
        gone = ~np.isin(np.arange(len(groups)), groups) | (np.arange(len(groups)) == one)
        return np.where(conflict | gone, np.inf, unlike)

    table = np.array([distances(one) for one in range(len(groups))])
    while np.isfinite(table.min()):
        kept, gone = np.unravel_index(table.argmin(), table.shape)
        for part in found[:3]:
            part[kept] += part[gone]
        groups[groups == gone] = kept
        table[gone] = table[:, gone] = np.inf
        table[kept] = table[:, kept] = distances(int(kept))
    return numbered(groups)


def noisy_divergence(found: Sums, name: str) -> np.ndarray:
    """As the plain `conditional` and `joint`, less what sampling and noise add to a square."""
    means, variances = found.means()
    if name == "joint":
        shares = found.counts / found.counts.sum(1, keepdims=True)
        means, variances = means * shares[..., None], variances * shares**2
    rows = []
    for one in range(len(means)):
        both = variances[one] + variances
        squares = np.square(means[one] - means).sum(2) - both * means.shape[2]
        weights = ((found.counts[one] >= 1) & (found.counts >= 1)) / both
        with np.errstate(invalid="ignore"):
            mean = (weights * squares).sum(1) / weights.sum(1)
        rows.append(np.sqrt((squares.sum(1) if name == "joint" else mean).clip(0)))
    return divergences.completed(np.array(rows, np.float32))


class PrivateStatistics(ClientStatistics):
    """Its federation has no training examples, so the plain statistics cannot be computed."""

    def __init__(self, vault: Vault, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.vault = vault

    def divergence(self, name: str) -> np.ndarray:
        if name == "label-js":
            return super().divergence(name)
        found = self.sums
        assert found
        return noisy_divergence(found, name) if self.world.is_root else np.empty((0, 0))

    def keep_profiles(self, method: str, groups: np.ndarray, divergence: str) -> None:
        """No client can join a private run."""

    @cached_property
    def sums(self) -> Sums | None:
        """Collective at first. None if the budget has no room for summaries that would tell."""
        if SUMMARIES not in self.vault.ledger:
            return None
        encoding, task = self.federation.encoding, self.federation.encoding.task

        def vectors(x: Tensor) -> Tensor:
            x = encoding.prepare(x)
            if x.ndim == 4:
                side = max(1, math.isqrt(round(1.1 * SUMMARY_WIDTH / x.shape[1])))
                x = nn.functional.adaptive_avg_pool2d(x, min(side, *x.shape[2:]))
            return BagOfWords(encoding.text)(x) if encoding.text else x.flatten(1)

        inputs = vectors(torch.zeros(1, *encoding.shape)).shape[1]
        drawn = stream(self.config.seed, "projection").standard_normal((inputs, SUMMARY_WIDTH))
        wide = inputs > 1.1 * SUMMARY_WIDTH
        axes = torch.tensor(np.linalg.qr(drawn)[0] if wide else np.eye(inputs), dtype=torch.float32)

        def statistic(x: Tensor, y: Tensor, _: Tensor) -> Tensor:
            features = nn.functional.normalize(vectors(x) @ axes.to(x.device), dim=1)
            strata = torch.eye(task.stratum_count)[task.strata(task.encode(y.cpu().numpy()))]
            return (strata.to(x.device)[..., None] * features[:, None]).flatten(1)

        sums = self.vault.noisy_sum_by_client(
            SUMMARIES, statistic, task.stratum_count * axes.shape[1], 1.0
        )
        assert sums is not None
        counts = self.federation.label_counts * (self.vault.units / self.sizes)[:, None]
        noise = self.vault.ledger[SUMMARIES].noise
        return Sums(sums.reshape(*counts.shape, -1), counts, np.ones(len(counts)), noise)
