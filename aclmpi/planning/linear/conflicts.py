"""Groups of clients whose pulls on a shared model conflict.

Real clients all differ a little, which is no reason to part them. Two groups stay apart only if
there is a gap between them, and if their difference is large beside the effects themselves.
"""

from functools import partial

import numpy as np
import torch

from aclmpi.planning.grouping.modularity import numbered
from aclmpi.planning.linear.client_scores import ClientScores, priors
from aclmpi.planning.linear.model import Linear, Weights
from aclmpi.planning.statistics.summaries import sum_by

MAX_GROUPS = 12
# Squared distances between two groups: over the true spread within groups, where cutting one
# bell curve in two gives 7; and over the squared size of their models' weights.
MIN_GAP, MIN_CONFLICT = 8.0, 0.4
MIN_EVIDENCE = 0.5  # the logarithm of the odds against one group
# The prior mean of the spread within groups, over the effects' squared size. Without it, two
# clients could never be shown to conflict.
USUAL_SPREAD = 0.1
REFINEMENTS = 3


def conflicting_groups(
    linear: Linear, found: ClientScores, own_intercepts: bool, seed: int
) -> np.ndarray:
    """Collective."""
    groups = linear.world.on_root(partial(_clustered, found, seed))
    for _ in range(REFINEMENTS if groups.any() else 0):
        before, groups = groups, _reassigned(linear, groups, own_intercepts)
        if np.array_equal(before, groups):
            break
    return groups


def _clustered(found: ClientScores, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans

    together = np.zeros(len(found.steps), np.int64)
    weights, tried = 1 / (found.noise + np.median(found.noise)), [together]
    for count in range(2, min(MAX_GROUPS, len(np.unique(found.steps.round(6), axis=0))) + 1):
        means = KMeans(count, n_init=10, random_state=seed % 2**32)
        tried.append(numbered(means.fit_predict(found.steps, sample_weight=weights)))
    groups = max(tried, key=lambda groups: _evidence(found, groups)[0])
    while pair := _weakest_pair(found, groups):
        groups = numbered(np.where(groups == pair[0], pair[1], groups))
    convincing = _evidence(found, groups)[0] > _evidence(found, together)[0] + MIN_EVIDENCE
    return groups if convincing else together


def _evidence(found: ClientScores, groups: np.ndarray) -> tuple[float, float]:
    """The log posterior of the groups, if their means and the clients' departures from those are
    Gaussian about any centre, at the likeliest variances; and the departures' squared length."""
    steps, sizes, best = found.steps, np.bincount(groups), (-np.inf, 0.0)
    lengths, chosen = np.square(steps).sum(1), float(sizes @ np.log(sizes / len(groups)))
    scale = np.average(lengths, weights=1 / found.noise) + found.noise.min()
    effects = np.average(
        np.square(found.shared + steps).sum(1) - found.noise, weights=1 / found.noise
    )
    usual = USUAL_SPREAD * max(effects, found.noise.min())
    between = scale * np.geomspace(1e-3, 10, 13)[:, None]
    for within in scale * np.append(0, np.geomspace(1e-3, 2, 23)):
        weights = 1 / (within + found.noise)
        totals = np.bincount(groups, weights)
        sums, kept = (
            sum_by(groups, steps * weights[:, None], len(sizes)),
            1 / (1 + between * totals),
        )
        saved = (between * kept) @ np.square(sums).sum(1) + np.log(kept).sum(1)
        centre = np.square(kept @ sums).sum(1) / (kept @ totals) - np.log(kept @ totals)
        fit = (
            found.freedom / 2 * (np.log(weights).sum() - weights @ lengths + (saved + centre).max())
        )
        best = max(best, (round(float(fit - within / usual) + chosen, 6), -float(within)))
    return best[0], -best[1]


def _weakest_pair(found: ClientScores, groups: np.ndarray) -> tuple[int, int] | None:
    """The two groups with the least claim to stay apart, if that claim is too weak."""
    within, count = _evidence(found, groups)[1], groups.max() + 1
    weights = 1 / (within + found.noise)
    noise = 1 / np.bincount(groups, weights)
    means = sum_by(groups, found.steps * weights[:, None], count) * noise[:, None]
    effects = (np.square(found.shared + means).sum(1) - noise).clip(1e-12)
    claims = []
    for a, b in zip(*np.triu_indices(count, 1), strict=True):
        apart = np.square(means[a] - means[b]).sum() - noise[a] - noise[b]
        needed = max(MIN_GAP * within, MIN_CONFLICT * (effects[a] + effects[b]) / 2)
        claims.append((apart / needed, (int(a), int(b))))
    return min(claims)[1] if claims and min(claims)[0] < 1 else None


def _reassigned(linear: Linear, groups: np.ndarray, own_intercepts: bool) -> np.ndarray:
    """Each client goes to the group whose own linear model suits it best."""
    weights, losses = linear.fit(groups, priors(own_intercepts)), []
    for group in range(groups.max() + 1):
        everyone = np.full_like(groups, group)
        moved = Weights(weights.slopes, [weights.intercepts[1][torch.from_numpy(everyone)]])
        outputs = linear.outputs(weights if own_intercepts else moved, everyone)
        losses.append(linear.by_client(linear.losses(outputs)[0][:, 0]))
    return linear.world.broadcast(numbered(np.round(losses, 6).argmin(0)))
