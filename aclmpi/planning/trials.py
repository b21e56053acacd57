"""Choosing among plans by trial: the proxy scores many, and the simplest good one is kept.

It reads training examples only. docs/auto.md gives the steps.
"""

from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist

import numpy as np
from scipy.sparse import csr_array

from aclmpi.planning.collaboration import capacities, modular_groups
from aclmpi.planning.grouping.partition import count_groups, renumber_groups
from aclmpi.planning.plan import weights_by_size
from aclmpi.planning.small_clients import join_largest_group
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.planning.statistics.proxy import DIGITS

# The chance that any client is sent off alone when none would gain by it.
FALSE_ALARMS = 0.05
# The fewest examples that can show a client to be better off alone, and the least gain in loss.
MIN_EXAMPLES = 10
MIN_GAIN_ALONE = 0.01
# A plan whose loss is within this share of the best one's is as good, however small the error.
MIN_MARGIN = 0.01
# A client with fewer examples is grouped by the very labels that would then score its group.
MIN_GROUPED = 4
# Mixed weights with more entries than this take too long to score.
MAX_MIXED_ENTRIES = 2**18


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A plan that was tried, with the label prior or without, whichever scored better."""

    groups: np.ndarray
    weights: csr_array
    divergence: str | None  # by which its groups were found, if by any
    capacity: float | None
    mixed: bool  # whether a group trains on its mean α*, rather than on its members alone
    label_prior: bool
    losses: np.ndarray  # of this rank's sampled examples
    score: float  # the mean loss over all clients

    @property
    def model_count(self) -> int:
        return int(self.weights.shape[0])

    def lone_clients(self) -> list[int]:
        """Return the clients that share their model with nobody, and learn from nobody else."""
        if self.model_count == 1:
            return []
        has_one_user = np.bincount(self.groups) == 1
        has_one_feeder = np.diff(self.weights.indptr) == 1
        return np.flatnonzero((has_one_user & has_one_feeder)[self.groups]).tolist()

    def record(self) -> dict[str, object]:
        """Return what plan.json keeps of it."""
        return {
            "models": self.model_count,
            "divergence": self.divergence,
            "capacity": self.capacity,
            "mixed": self.mixed,
            "label_prior": self.label_prior,
            "score": self.score,
        }


@dataclass(frozen=True, kw_only=True)
class Trials:
    """The plans that were tried, and the choice."""

    together: Candidate  # one model for all
    alone: Candidate  # a model for each client
    tried: list[Candidate]  # those two, and the groupings between them
    chosen: Candidate
    scored_count: int  # of the clients, which is all but those too small to be summarised


def try_plans(statistics: ClientStatistics, divergences: dict[str, np.ndarray]) -> Trials:
    """Score the plans that these divergences lead to, and choose. Every rank must call it."""
    client_count = len(statistics.sizes)
    together = _score(statistics, np.zeros(client_count, np.int64))
    alone = _score(statistics, np.arange(client_count))
    grouped = []
    if np.median(statistics.sizes) >= MIN_GROUPED:
        grouped = _score_groupings(statistics, divergences)
    tried = [together, *grouped, alone]

    chosen = together
    if statistics.fit_proxy().sizes.sum() >= 2 * MIN_EXAMPLES:  # fewer can show no difference
        chosen = _simplest_good(statistics, tried)
    chosen = _release_losers(statistics, chosen, alone)
    chosen = _place_small_clients(statistics, chosen)
    return Trials(
        together=together,
        alone=alone,
        tried=tried,
        chosen=chosen,
        scored_count=int(statistics.fit_proxy().is_scored.sum()),
    )


def _score(
    statistics: ClientStatistics,
    groups: np.ndarray,
    *,
    mixed_weights: csr_array | None = None,
    divergence: str | None = None,
    capacity: float | None = None,
) -> Candidate:
    proxy = statistics.fit_proxy()
    weights = weights_by_size(groups, statistics.sizes) if mixed_weights is None else mixed_weights
    losses = proxy.losses(groups, weights)
    scores = {label_prior: proxy.score(losses[label_prior]) for label_prior in (False, True)}
    label_prior = scores[True] < scores[False]
    return Candidate(
        groups=groups,
        weights=weights,
        divergence=divergence,
        capacity=capacity,
        mixed=mixed_weights is not None,
        label_prior=label_prior,
        losses=losses[label_prior],
        score=scores[label_prior],
    )


def _score_groupings(
    statistics: ClientStatistics, divergences: dict[str, np.ndarray]
) -> list[Candidate]:
    """Score the groups of each divergence and λ, trained on their members and on their mean α*."""
    sizes = statistics.sizes
    candidates = []
    seen = set()
    # Where small classes are withheld, outsiders would seem to bring classes that a group has.
    tries_mixing = statistics.federation.min_count == 1
    for name, matrix in divergences.items():
        find_groups = partial(
            modular_groups, matrix, sizes, count=None, seed=statistics.config.seed
        )
        for capacity in capacities(len(sizes)):
            groups, mean_alpha = statistics.world.on_root(partial(find_groups, capacity=capacity))
            if count_groups(groups) == 1:
                continue
            score = partial(_score, statistics, groups, divergence=name, capacity=capacity)
            if count_groups(groups) < len(sizes) and groups.tobytes() not in seen:
                seen.add(groups.tobytes())
                candidates.append(score())
            draws_on_outsiders = mean_alpha.nnz > len(sizes)
            if tries_mixing and draws_on_outsiders and mean_alpha.nnz <= MAX_MIXED_ENTRIES:
                candidates.append(score(mixed_weights=mean_alpha))
    return candidates


def _simplest_good(statistics: ClientStatistics, candidates: list[Candidate]) -> Candidate:
    """Return the one with fewest models that is within a standard error of the best.

    Groups are found on the same examples that score them, which flatters them a little. So one
    model for all gets twice the margin.
    """
    best = min(candidates, key=lambda candidate: candidate.score)
    simplest_first = sorted(candidates, key=lambda each: (each.model_count, each.mixed, each.score))
    proxy = statistics.fit_proxy()
    scored_count = int(proxy.is_scored.sum())
    for candidate in simplest_first:
        errors = proxy.by_client(candidate.losses - best.losses).error
        standard_error = round(float(np.linalg.norm(errors)) / scored_count, DIGITS)
        margin = max(standard_error, MIN_MARGIN * best.score)
        if candidate.model_count == 1:
            margin *= 2
        if candidate.score - best.score <= margin:
            return candidate
    return best


def _release_losers(statistics: ClientStatistics, chosen: Candidate, alone: Candidate) -> Candidate:
    """Give a model of its own to each client that is clearly better off with one, if that pays."""
    proxy = statistics.fit_proxy()
    client_count = len(statistics.sizes)
    harm = proxy.by_client(chosen.losses - alone.losses)
    threshold = NormalDist().inv_cdf(1 - FALSE_ALARMS / max(client_count, 2))  # Bonferroni's
    is_harmed = harm.mean > threshold * harm.error + MIN_GAIN_ALONE
    has_partners = np.bincount(chosen.groups)[chosen.groups] > 1
    losers = is_harmed & has_partners & (proxy.sizes >= MIN_EXAMPLES)
    if not losers.any():
        return chosen

    own_groups = chosen.model_count + np.arange(client_count)
    groups = renumber_groups(np.where(losers, own_groups, chosen.groups))
    parted = _score(statistics, groups, divergence=chosen.divergence, capacity=chosen.capacity)
    return parted if parted.score < chosen.score else chosen


def _place_small_clients(statistics: ClientStatistics, chosen: Candidate) -> Candidate:
    """Give the clients that were too small to be scored the model of the largest group."""
    is_small = ~statistics.fit_proxy().is_scored
    if not is_small.any():
        return chosen
    groups = join_largest_group(chosen.groups, is_small, statistics.sizes)
    if not chosen.mixed:
        return replace(chosen, groups=groups, weights=weights_by_size(groups, statistics.sizes))
    earlier_model = np.zeros(count_groups(groups), np.int64)
    earlier_model[groups[~is_small]] = chosen.groups[~is_small]
    return replace(chosen, groups=groups, weights=chosen.weights[earlier_model])
