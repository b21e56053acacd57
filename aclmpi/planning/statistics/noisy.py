"""Groups and divergences from noisy class sums, which is all that a private run can compare."""

import copy
from dataclasses import dataclass

import numpy as np

from aclmpi.planning.grouping.partition import renumber_groups
from aclmpi.planning.statistics import divergences

# Two groups stay apart if their classes differ, between them, by this much of what the classes
# differ within one; reversed labels give 4, and shuffled ones 2.
MIN_CONFLICT = 0.7
# They must also differ by this many times what the best split of pure noise would show.
MIN_EVIDENCE = 1.3


@dataclass(frozen=True, kw_only=True)
class NoisySums:
    """For some groups of clients: each class's noisy sum of feature vectors of length 1."""

    sums: np.ndarray  # (groups, classes, width)
    counts: np.ndarray  # (groups, classes)
    clients: np.ndarray  # (groups,): how many clients added their noise
    noise: float  # the standard deviation that one client adds to each number

    def class_means(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the means, and the variance of each of their numbers from noise and sampling."""
        counts = self.counts.clip(1e-3)
        from_noise = self.clients[:, None] * self.noise**2 / counts**2
        from_sampling = 1 / counts / self.sums.shape[2]
        return self.sums / counts[..., None], from_noise + from_sampling

    def shared_classes(self, group: int) -> np.ndarray:
        """Return (groups, classes): whether both `group` and each group have that class."""
        return (self.counts[group] >= 1) & (self.counts >= 1)

    def absorb(self, kept: int, absorbed: int) -> None:
        """Add the sums of the group `absorbed` to those of `kept`."""
        self.sums[kept] += self.sums[absorbed]
        self.counts[kept] += self.counts[absorbed]
        self.clients[kept] += self.clients[absorbed]


@dataclass(frozen=True, kw_only=True)
class _Contrasts:
    """How one group and each group tell the classes apart. Each field has one entry a group."""

    difference: np.ndarray  # χ² of how they differ in that
    common: np.ndarray  # χ² of what they have in common
    freedom: np.ndarray  # the degrees of freedom of both


def noisy_groups(sums: NoisySums) -> np.ndarray:
    """Return each client's group, by merging the most alike groups until all pairs conflict."""
    sums = copy.deepcopy(sums)
    groups = np.arange(len(sums.sums))
    costs = np.array([_merge_costs(sums, groups, group) for group in range(len(groups))])
    while np.isfinite(costs.min()):
        kept, absorbed = map(int, np.unravel_index(costs.argmin(), costs.shape))
        sums.absorb(kept, absorbed)
        groups[groups == absorbed] = kept
        costs[absorbed] = costs[:, absorbed] = np.inf
        costs[kept] = costs[:, kept] = _merge_costs(sums, groups, kept)
    return renumber_groups(groups)


def _merge_costs(sums: NoisySums, groups: np.ndarray, group: int) -> np.ndarray:
    """Return how unlike `group` each group is; infinite for one that it may not merge with."""
    contrasts = _contrasts(sums, group)
    freedom = contrasts.freedom
    excess = contrasts.difference - freedom
    effects = contrasts.common - freedom / 2 + contrasts.difference / 4
    by_chance = (np.sqrt(freedom) + np.sqrt(sums.clients[group] + sums.clients) + 1) ** 2
    is_clear = contrasts.difference > MIN_EVIDENCE * by_chance
    is_large = excess > MIN_CONFLICT * effects

    # Clear likeness goes first, so that a noisy client cannot bridge two groups.
    margin = 3 * np.sqrt(2 * freedom + 1)
    costs = (excess + margin) / (effects.clip(0) + margin)
    is_absorbed = ~np.isin(np.arange(len(groups)), groups)
    costs[(is_clear & is_large) | is_absorbed] = np.inf
    costs[group] = np.inf
    return costs


def _contrasts(sums: NoisySums, group: int) -> _Contrasts:
    """Compare `group` with each group. Moving all of a group's inputs alike changes nothing."""
    means, variances = sums.class_means()
    weights = sums.shared_classes(group) / (variances[group] + variances)
    shared_class_count = np.count_nonzero(weights, 1)
    return _Contrasts(
        difference=_spread_over_classes(means[group] - means, weights),
        common=_spread_over_classes((means[group] + means) / 2, weights),
        freedom=(shared_class_count - 1).clip(0) * means.shape[2],
    )


def _spread_over_classes(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each group's weighted sum of squares of `values` about their weighted mean."""
    total_weights = weights.sum(1).clip(1e-300)
    centre = np.einsum("gc,gcd->gd", weights, values) / total_weights[:, None]
    return np.einsum("gc,gcd->g", weights, np.square(values - centre[:, None]))


def noisy_divergence(sums: NoisySums, name: str) -> np.ndarray:
    """Return the `joint` or `conditional` divergence, less what sampling and noise add to it."""
    squared = _squared_joint(sums) if name == "joint" else _squared_conditional(sums)
    return divergences.fill_gaps(np.sqrt(squared.clip(0)).astype(np.float32))


def _squared_joint(sums: NoisySums) -> np.ndarray:
    means, variances = sums.class_means()
    shares = sums.counts / sums.counts.sum(1, keepdims=True)
    means = means * shares[..., None]
    variances = variances * shares**2
    rows = [_class_squares(means, variances, client).sum(1) for client in range(len(means))]
    return np.array(rows)


def _squared_conditional(sums: NoisySums) -> np.ndarray:
    means, variances = sums.class_means()
    rows = []
    for client in range(len(means)):
        squares = _class_squares(means, variances, client)
        weights = sums.shared_classes(client) / (variances[client] + variances)
        with np.errstate(invalid="ignore"):  # NaN marks a pair with no class in common
            rows.append((weights * squares).sum(1) / weights.sum(1))
    return np.array(rows)


def _class_squares(means: np.ndarray, variances: np.ndarray, client: int) -> np.ndarray:
    """Return (clients, classes): the unbiased squared distances from one client's class means."""
    bias = (variances[client] + variances) * means.shape[2]
    return np.square(means[client] - means).sum(2) - bias
