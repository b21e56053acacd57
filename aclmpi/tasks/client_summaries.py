"""Metrics that each client computes from its own records, and that are then put together.

Only the summaries travel. Put together, they give the entries that `metrics.summary` and
`gains.paired_gains` compute from all records at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aclmpi.tasks.gains import paired_gains
from aclmpi.tasks.metrics import Z_95, Metric, TestSet, estimate_of, sampling_error, summary


@dataclass(frozen=True, kw_only=True)
class ClientRecords:
    """One client's records under one method, as a metric takes them."""

    records: np.ndarray
    subjects: np.ndarray | None  # of each record, numbered from 0

    @property
    def tests(self) -> TestSet:
        """The test set that consists of this client alone."""
        return TestSet(np.array([len(self.records)]), self.subjects)


@dataclass(frozen=True, kw_only=True)
class ClientSummary:
    """One client's value of a metric or of a gain, from at least two examples or subjects."""

    value: float
    interval: list[float] | None
    variance: float  # of the value, over test sets


def summarise_metric(metric: Metric, client: ClientRecords) -> ClientSummary | None:
    """Return a client's value of a metric, or None where it has none."""
    estimate = estimate_of(metric, client.records)
    if estimate is None:
        return None
    (interval,) = summary(metric, client.records, client.tests)["intervals"]
    error = sampling_error(estimate.influence, client.subjects)
    return ClientSummary(value=estimate.value, interval=interval, variance=error.variance)


def summarise_gain(
    metric: Metric, ours: ClientRecords, theirs: ClientRecords
) -> ClientSummary | None:
    """Return what a client gains by one method over another, or None where either has no value."""
    gains = paired_gains(metric, ours.records, theirs.records, ours.tests)
    if math.isnan(gains.mean):
        return None
    ends = [gains.low.item(), gains.high.item()]
    return ClientSummary(
        value=gains.mean,
        interval=ends if np.isfinite(ends).all() else None,
        variance=(gains.margin / Z_95) ** 2,
    )


def metric_entry(
    metric: Metric, clients: Sequence[ClientSummary | None], *, pooled: float | None
) -> dict[str, Any]:
    """Return a metric's entry in results.json, from each client's summary."""
    entry = gains_entry(clients)
    mean = entry.pop("mean")
    margin = entry.pop("margin")
    interval = None
    if mean is not None:
        interval = np.clip([mean - margin, mean + margin], *metric.bounds).tolist()
    return {"mean": mean, "interval": interval, "pooled": pooled, **entry}


def gains_entry(clients: Sequence[ClientSummary | None]) -> dict[str, Any]:
    """Return the clients' values and intervals, their mean, and half the width of its interval."""
    known = [client for client in clients if client]
    mean = margin = None
    if known:
        mean = float(np.mean([client.value for client in known]))
        variance = np.nansum([client.variance for client in known])
        margin = Z_95 * math.sqrt(variance) / len(known)
    return {
        "mean": mean,
        "margin": margin,
        "per_client": [client.value if client else None for client in clients],
        "intervals": [client.interval if client else None for client in clients],
    }
