"""What one method gains over another on the same test examples, with 95% intervals."""

import math
from typing import NamedTuple

import numpy as np

from aclmpi.tasks.metrics import Z_95, Metric, TestSet, by_client, sampling_variance, student


class Gains(NamedTuple):
    """Above 0 is better. NaN for a client without a value, or with too little for an interval."""

    gain: np.ndarray
    low: np.ndarray
    high: np.ndarray
    mean: float  # over the clients
    margin: float  # half the width of its interval


def paired_gains(metric: Metric, ours: np.ndarray, theirs: np.ndarray, tests: TestSet) -> Gains:
    rows = []
    estimates = (by_client(metric, records, tests) for records in (ours, theirs))
    for one, other, subjects in zip(*estimates, tests.units(), strict=True):
        if one is None or other is None:
            rows.append([math.nan] * 4)
            continue
        gain, change = metric.sign * (one.value - other.value), one.influence - other.influence
        variance, count = sampling_variance(change, subjects)
        centre, margin = gain, student(count) * math.sqrt(variance)
        if metric.name == "accuracy" and subjects is None:
            centre, margin = _bonett_price(change)
        reach = metric.bounds[1] - metric.bounds[0]
        ends = np.clip([centre - margin, centre + margin], -reach, reach)
        rows.append([gain, *ends, variance if count > 1 else gain**2])
    gains, low, high, variances = np.array(rows).T
    if not (scored := np.isfinite(gains).sum()):
        return Gains(gains, low, high, math.nan, math.nan)
    margin = Z_95 * math.sqrt(np.nansum(variances)) / scored
    return Gains(gains, low, high, float(np.nanmean(gains)), float(margin))


def _bonett_price(change: np.ndarray) -> tuple[float, float]:
    """Their adjusted Wald interval for paired proportions. It adds one example to each kind of
    disagreement, so few examples give a wide interval even when the methods agree on all."""
    up, down = (((change == side).sum() + 1) / (len(change) + 2) for side in (1, -1))
    return up - down, Z_95 * math.sqrt((up + down - (up - down) ** 2) / (len(change) + 2))
