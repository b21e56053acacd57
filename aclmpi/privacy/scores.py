"""A private run's scores, from noisy histograms of its test rows, and how uncertain they are.

The intervals cover both the luck of the test rows and the noise. They come from simulation: the
released histogram is drawn again many times, with each of the two sources of error.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aclmpi.privacy import budget
from aclmpi.privacy.accounting import NoisySum, Release
from aclmpi.privacy.vault import Side, Vault
from aclmpi.seeding import stream
from aclmpi.tasks.histograms import FromShares, ScoreHistogram, all_weights, ratio, split_cells
from aclmpi.tasks.metrics import SHARE_BOUNDS, Z_95, Metric
from aclmpi.tasks.task import Task

# From examples' stored inputs and their clients to a method's outputs, with any label prior.
# Row i of the result may depend on example i alone.
Outputs = Callable[[Tensor, Tensor], Tensor]

SIMULATIONS = 200
# A histogram gives a score only if its total is so many deviations of that total's noise.
MIN_SIGNAL = 3.0
# A score from 0 to 1 is withheld if its noise is above this; any other, if above its own size.
MAX_SHARE_NOISE = 0.25
# Each client is scored only if there are at most so many.
MAX_SCORED_CLIENTS = 1000
# Before the test rows are counted, they are taken to be this share of the training rows.
USUAL_TEST_RATIO = 1 / 3


@dataclass(frozen=True)
class NoisyScores:
    """What a private run may say about its test rows."""

    test_sizes: np.ndarray  # noisy, for each client
    # By method and metric, the entry of results.json. It has two keys more than that of a run
    # with records: `noise`, the deviation that noise alone adds to `mean`, `pooled` and each of
    # `per_client`; and `over`, which is "rows" where `mean` had to be the pooled value.
    summaries: dict[str, dict[str, dict[str, Any]]]


class _Score(NamedTuple):
    """A value, the deviation that the noise gives it, and its deviation with sampling too."""

    value: float
    noise: float
    error: float


def noisy_scores(
    vault: Vault, task: Task, outputs: Mapping[str, Outputs], margins: Mapping[str, np.ndarray]
) -> NoisyScores:
    """Score each method on the vault's test rows. Every rank must call it, and gets the same.

    `margins` has each method's margin of the intervals, for each client. A second call, as after
    a crash, returns what the first released.
    """
    histograms = task.score_histograms(exact=False)
    # Each histogram of a row has length 1 at most, so all of them together have this length.
    bound = math.sqrt(len(histograms) * len(outputs))
    width = len(outputs) * sum(histogram.cell_count for histogram in histograms)

    @torch.no_grad()
    def statistic(x: Tensor, y: Tensor, clients: Tensor) -> Tensor:
        targets = torch.from_numpy(task.encode(y.cpu().numpy()))
        weights = []
        for method, compute in outputs.items():
            records = task.records(compute(x, clients).float().cpu(), targets).numpy()
            own_margins = margins[method][clients.cpu().numpy()]
            weights.append(all_weights(histograms, np.column_stack([records, own_margins])))
        return torch.from_numpy(np.hstack(weights)).to(x.device)

    vault.ledger.plan_test_releases(_wanted_releases(vault, bound))
    by_client = pooled = None
    if budget.SCORES_BY_CLIENT in vault.ledger:
        by_client = vault.ledger.release_once(
            budget.SCORES_BY_CLIENT,
            lambda: vault.noisy_sums_of_clients(
                budget.SCORES_BY_CLIENT, statistic, width, bound, side=Side.TEST
            ),
        )
    if budget.SCORES in vault.ledger:
        pooled = vault.ledger.release_once(
            budget.SCORES,
            lambda: vault.noisy_total(budget.SCORES, statistic, width, bound, side=Side.TEST),
        )
    elif by_client is not None:
        pooled = by_client.over_clients()
    return _summarise(task, histograms, list(outputs), by_client, pooled, vault.units)


def _wanted_releases(vault: Vault, bound: float) -> list[Release]:
    """Return the releases of test rows: by client, for all clients together, or both."""
    pooled_only = [Release(budget.SCORES, 1.0)]
    clients = len(vault.units)
    if vault.protects_clients or clients > MAX_SCORED_CLIENTS:
        return pooled_only
    if not vault.trusts_ranks or clients == 1:
        return [Release(budget.SCORES_BY_CLIENT, 1.0)]  # whose sum is as good as a pooled one
    # With half of the budget, the total of a histogram with two cells has twice this noise.
    noise = bound * budget.whole_noise(vault.ledger.config)
    if USUAL_TEST_RATIO * vault.units.max() < MIN_SIGNAL * 2 * noise:
        return pooled_only
    return [Release(budget.SCORES_BY_CLIENT, 0.6), Release(budget.SCORES, 0.4)]


def _summarise(
    task: Task,
    histograms: Sequence[ScoreHistogram],
    methods: list[str],
    by_client: NoisySum | None,
    pooled: NoisySum | None,
    units: np.ndarray,
) -> NoisyScores:
    """Turn the released sums into scores. Either may be missing, or lost in a crash."""
    columns = [(method, histogram) for method in methods for histogram in histograms]
    layout = [histogram for _, histogram in columns]
    client_scores: dict[tuple[str, str], list[_Score | None]] = {}
    pooled_scores: dict[tuple[str, str], list[_Score | None]] = {}
    for released, scores in ((by_client, client_scores), (pooled, pooled_scores)):
        if released is None:
            continue
        parts = split_cells(layout, np.atleast_2d(released.values))
        for (method, histogram), counts in zip(columns, parts, strict=True):
            for name, from_shares in histogram.metrics.items():
                scores[method, name] = [_score(from_shares, row, released.noise) for row in counts]

    summaries: dict[str, dict[str, dict[str, Any]]] = {method: {} for method in methods}
    for metric in task.metrics:
        of_clients = {}
        for method in methods:
            own = client_scores.get((method, metric.name), [None] * len(units))
            of_clients[method] = [_unless_drowned(metric, score) for score in own]
        # All methods' means are of one kind, so that they can be compared.
        is_over_clients = all(None not in own for own in of_clients.values())
        for method in methods:
            (of_all,) = pooled_scores.get((method, metric.name), [None])
            summaries[method][metric.name] = _summary(
                metric,
                of_clients[method],
                _unless_drowned(metric, of_all),
                is_over_clients=is_over_clients,
            )
    return NoisyScores(_test_sizes(layout, by_client, pooled, units), summaries)


def _test_sizes(
    layout: Sequence[ScoreHistogram],
    by_client: NoisySum | None,
    pooled: NoisySum | None,
    units: np.ndarray,
) -> np.ndarray:
    """Return about how many test rows each client has, which every histogram's total tells."""

    def rows(released: NoisySum) -> np.ndarray:
        totals = [part.sum(-1) for part in split_cells(layout, released.values)]
        precisions = [1 / histogram.cell_count for histogram in layout]
        return np.average(totals, axis=0, weights=precisions)

    if by_client is not None:
        sizes = rows(by_client)
    elif pooled is not None:
        sizes = rows(pooled) * units / units.sum()
    else:
        sizes = np.zeros(len(units))
    return np.round(sizes).clip(0).astype(np.int64)


def _score(from_shares: FromShares, counts: np.ndarray, noise: float) -> _Score | None:
    """Return a metric of one noisy histogram, or None if the noise drowns it."""
    total = counts.sum()
    if total <= max(MIN_SIGNAL * noise * math.sqrt(len(counts)), 0.5):
        return None
    rng = stream(0, "uncertainty of a noisy score")  # this noise protects nothing
    shape = (SIMULATIONS, len(counts))
    # Like half an example in each cell of two, so that a perfect score keeps a width.
    plausible = counts.clip(0) + 1 / len(counts)
    sampling = rng.standard_normal(shape) * np.sqrt(plausible * total / plausible.sum())
    with_noise = counts + noise * rng.standard_normal(shape)

    def metric_of(histogram: np.ndarray) -> np.ndarray:
        return from_shares(ratio(histogram, histogram.sum(-1, keepdims=True)))

    value = float(metric_of(counts))
    by_noise = metric_of(with_noise)
    by_both = metric_of(with_noise + sampling)
    if not math.isfinite(value) or np.isfinite(by_both).mean() < 0.95:
        return None
    return _Score(value, noise=float(np.nanstd(by_noise)), error=float(np.nanstd(by_both)))


def _unless_drowned(metric: Metric, score: _Score | None) -> _Score | None:
    """Return the score, or None if its noise leaves nearly every value possible."""
    if score is None:
        return None
    limit = MAX_SHARE_NOISE if metric.bounds == SHARE_BOUNDS else abs(score.value)
    return score if score.noise <= limit else None


def _summary(
    metric: Metric, clients: list[_Score | None], pooled: _Score | None, *, is_over_clients: bool
) -> dict[str, Any]:
    """Return a metric's entry in results.json."""
    scored = [score for score in clients if score]
    mean = pooled
    if is_over_clients:
        mean = _Score(
            value=float(np.mean([score.value for score in scored])),
            noise=math.hypot(*(score.noise for score in scored)) / len(scored),
            error=math.hypot(*(score.error for score in scored)) / len(scored),
        )

    def value_of(score: _Score | None) -> float | None:
        return float(np.clip(score.value, *metric.bounds)) if score else None

    def interval_of(score: _Score | None) -> list[float] | None:
        if score is None:
            return None
        centre = np.clip(score.value, *metric.bounds)
        ends = [centre - Z_95 * score.error, centre + Z_95 * score.error]
        return np.clip(ends, *metric.bounds).tolist()

    def noise_of(score: _Score | None) -> float | None:
        return score.noise if score else None

    return {
        "mean": value_of(mean),
        "interval": interval_of(mean),
        "pooled": value_of(pooled),
        "per_client": [value_of(score) for score in clients],
        "intervals": [interval_of(score) for score in clients],
        "over": "clients" if is_over_clients else "rows",
        "noise": {
            "mean": noise_of(mean),
            "pooled": noise_of(pooled),
            "per_client": [noise_of(score) for score in clients],
        },
    }
