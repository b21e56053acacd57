"""`auto`: score many plans with a cheap stand-in for the network, and keep the simplest good one.

It reads training examples only. docs/auto.md gives the steps.
"""

from collections.abc import Iterator
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from aclmpi.errors import listing
from aclmpi.methods.method import Method, Needs
from aclmpi.methods.partial.members import quantile_bins
from aclmpi.models.assignment import architectures
from aclmpi.planning.collaboration import capacities, modular_groups
from aclmpi.planning.grouping.modularity import numbered
from aclmpi.planning.grouping.weights import closed_form
from aclmpi.planning.linear.client_scores import client_scores, gradient_divergence
from aclmpi.planning.linear.conflicts import conflicting_groups
from aclmpi.planning.plan import Plan, by_size
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.planning.statistics.private import PrivateStatistics, noisy_groups

# The chance that any client is sent off alone when none would gain by it.
FALSE_ALARMS = 0.05
MIN_EVIDENCE = 10
# A client with fewer examples is grouped by the very labels that would then score its group.
MIN_GROUPED = 4
MAX_MIXED_ENTRIES = 2**18


class Candidate(NamedTuple):
    groups: np.ndarray
    weights: csr_array
    divergence: str | None
    capacity: float | None
    mixed: bool  # whether a group trains on its mean α*, rather than on its members alone
    label_prior: bool
    losses: np.ndarray
    score: float

    @property
    def models(self) -> int:
        return int(self.weights.shape[0])


def auto(statistics: ClientStatistics) -> Plan:
    if isinstance(statistics, PrivateStatistics):
        return _privately(statistics)
    task = statistics.federation.encoding.task
    if statistics.config.plan.pooling == "partial" or not task.defaults.plans_by_trials:
        return _by_conflicts(statistics)
    return _by_trials(statistics)


def _privately(statistics: PrivateStatistics) -> Plan:
    groups, details = np.zeros(len(statistics.sizes), np.int64), {}
    note = "One group: at this ε, the clients are too small or too many to be told apart."
    if found := statistics.sums:
        groups = statistics.world.on_root(partial(noisy_groups, found))
        statistics.arrays["auto/divergence"] = statistics.divergence("conditional")
        details, note = {"divergence": "conditional"}, _conflict_note(groups)
    prior = statistics.federation.encoding.task.defaults.private_label_prior
    notes = [f"{note} Each client has its own {'label prior' if prior else 'intercept'}."]
    return Plan(groups, by_size(groups, statistics.sizes), prior, details=details, notes=notes)


def _conflict_note(groups: np.ndarray) -> str:
    if groups.any():
        return f"{groups.max() + 1} groups, whose effects conflict."
    return "One group: no clients' effects clearly conflict."


def _by_conflicts(statistics: ClientStatistics) -> Plan:
    in_part, linear = statistics.config.plan.pooling == "partial", statistics.linear()
    found = client_scores(linear, in_part)
    groups = conflicting_groups(linear, found, in_part, statistics.config.seed)
    if statistics.world.is_root:
        statistics.arrays["auto/divergence"] = gradient_divergence(found, np.arange(len(groups)))
    note = _conflict_note(groups)
    return Plan(
        groups,
        by_size(groups, statistics.sizes),
        label_prior=False,
        details={"divergence": "gradient", "pooling": statistics.config.plan.pooling},
        notes=[note + " All clients share weights, and each has a few of its own." * in_part],
        bins=quantile_bins(linear.rows.x, statistics.world) if in_part else None,
    )


def _by_trials(statistics: ClientStatistics) -> Plan:
    clients = len(statistics.sizes)
    together, alone = (
        _scored(statistics, np.zeros(clients, np.int64)),
        _scored(statistics, np.arange(clients)),
    )
    divergences = {name: statistics.divergence(name) for name in ("conditional", "joint")}
    grouped = (
        _grouped(statistics, divergences) if np.median(statistics.sizes) >= MIN_GROUPED else []
    )
    candidates = [together, *grouped, alone]
    chosen, leavers = _without_losers(statistics, _simplest_good(statistics, candidates), alone)

    divergence = chosen.divergence or "conditional"
    statistics.keep_profiles("auto", chosen.groups, divergence)
    if statistics.world.is_root:
        statistics.arrays["auto/divergence"] = matrix = divergences.pop(divergence)
        divergences.clear()
        if chosen.capacity:
            statistics.arrays["auto/weights"] = closed_form(
                matrix, statistics.sizes, chosen.capacity
            )
    names = [statistics.federation.names[i] for i in leavers]
    details = {
        "divergence": divergence,
        "capacity": chosen.capacity,
        "mixed": chosen.mixed,
        "better_alone": names,
        "candidates": [_record(candidate) for candidate in candidates],
    }
    notes = _explanation(chosen, together, alone, len(candidates), names)
    # Deep networks and lone clients gain from shared features. A shallow network that a whole
    # group feeds does better from scratch.
    deep = any(each.name != "mlp" for each in architectures(statistics.config))
    warm = chosen.models > 1 and (deep or 2 * len(names) >= clients)
    return Plan(chosen.groups, chosen.weights, chosen.label_prior, warm, False, details, notes)


def _scored(
    statistics: ClientStatistics,
    groups: np.ndarray,
    mix: csr_array | None = None,
    divergence: str | None = None,
    capacity: float | None = None,
) -> Candidate:
    """With the label prior or without, whichever scores better."""
    weights = by_size(groups, statistics.sizes) if mix is None else mix
    losses = statistics.proxy().losses(groups, weights)
    score, prior = min((statistics.proxy().score(losses[prior]), prior) for prior in losses)
    return Candidate(
        groups, weights, divergence, capacity, mix is not None, prior, losses[prior], score
    )


def _grouped(
    statistics: ClientStatistics, divergences: dict[str, np.ndarray]
) -> Iterator[Candidate]:
    clients, seen = len(statistics.sizes), set()
    for name, matrix in divergences.items():
        for capacity in capacities(clients):
            groups, mix = statistics.world.on_root(
                partial(modular_groups, statistics, matrix, capacity, None)
            )
            if groups.max() == 0:
                continue
            if groups.max() + 1 < clients and groups.tobytes() not in seen:
                seen.add(groups.tobytes())
                yield _scored(statistics, groups, None, name, capacity)
            if clients < mix.nnz <= MAX_MIXED_ENTRIES:
                yield _scored(statistics, groups, mix, name, capacity)


def _simplest_good(statistics: ClientStatistics, candidates: list[Candidate]) -> Candidate:
    """Of those that are as good as the best, the one with fewest models; unmixed first.

    Groups are found on the same examples that score them, which flatters them a little. So one
    model for all gets twice the margin.
    """
    best = min(candidates, key=lambda candidate: candidate.score)
    if statistics.proxy().sizes.sum() < 2 * MIN_EVIDENCE:
        return candidates[0]  # too few examples to show any difference
    for candidate in sorted(candidates, key=lambda c: (c.models, c.mixed, c.score)):
        errors = statistics.proxy().by_client(candidate.losses - best.losses).error
        margin = max(round(float(np.linalg.norm(errors)) / len(errors), 9), 0.01 * best.score)
        if candidate.score - best.score <= margin * (2 if candidate.models == 1 else 1):
            return candidate
    return best


def _without_losers(
    statistics: ClientStatistics, chosen: Candidate, alone: Candidate
) -> tuple[Candidate, list[int]]:
    """Give a model of its own to each client that is clearly better off with one."""
    harm = statistics.proxy().by_client(chosen.losses - alone.losses)
    threshold = NormalDist().inv_cdf(1 - FALSE_ALARMS / max(len(statistics.sizes), 2))
    losers = (harm.mean > threshold * harm.error + 0.01) & (
        statistics.proxy().sizes >= MIN_EVIDENCE
    )
    losers &= np.bincount(chosen.groups)[chosen.groups] > 1
    if losers.any():
        groups = numbered(np.where(losers, chosen.models + np.arange(len(losers)), chosen.groups))
        parted = _scored(statistics, groups, None, chosen.divergence, chosen.capacity)
        if parted.score < chosen.score:
            chosen = parted
    single = (np.bincount(chosen.groups) == 1) & (np.diff(chosen.weights.indptr) == 1)
    return chosen, np.flatnonzero(single[chosen.groups]).tolist() if chosen.models > 1 else []


def _record(candidate: Candidate) -> dict[str, object]:
    keys = ("models", "divergence", "capacity", "mixed", "label_prior", "score")
    return {key: getattr(candidate, key) for key in keys}


def _explanation(
    chosen: Candidate, together: Candidate, alone: Candidate, tried: int, leavers: list[str]
) -> list[str]:
    clients = len(chosen.groups)
    if chosen.models == 1:
        what = "One model for all: no grouping did clearly better"
    elif len(leavers) == clients:
        what = "A model for each client: they differ too much to share one"
    elif chosen.divergence:
        how = f"by the {chosen.divergence} divergence at λ = {chosen.capacity:g}"
        what = f"{chosen.models} groups, {how}"
    else:
        what = "One model for most clients"
    notes = [
        f"{what}. Label prior {'on' if chosen.label_prior else 'off'}.",
        f"Cross-validated loss {chosen.score:.3f}, against {together.score:.3f} for one model "
        f"and {alone.score:.3f} alone ({tried} plans tried).",
    ]
    if 0 < len(leavers) < clients:
        notes.append(f"Better alone: {listing(leavers)}.")
    if clients > 1000:
        notes.append("The groups come from the large planner, which forms neither U nor the SDP.")
    return notes


METHOD = Method(
    auto,
    needs=lambda _: Needs(summaries=True),
    joinable=True,
    recommends=True,
    reads=("plan.pooling",),
    private="example",
    preference=6,
)
