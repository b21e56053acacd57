"""A metric of each client's test examples, with 95% intervals.

A metric gives its value, and each example's influence on it: to first order, the value's error is
the mean of the influences. Their spread gives an interval, summed by subject where rows share one.
The difference of two methods' influences gives a paired interval in the same way.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

Z_95 = 1.959964


class Estimate(NamedTuple):
    value: float
    influence: np.ndarray


class Metric(NamedTuple):
    name: str
    title: str
    # Of some records, whose last column is their intervals' margin; None where it is undefined.
    estimate: Callable[[np.ndarray], Estimate | None]
    higher_is_better: bool = True
    bounds: tuple[float, float] = (0, 1)
    percent: bool = False  # whether it is shown so, and its differences in points
    digits: int = 3
    max_clients: float = math.inf  # above this, only all clients' examples together have a value

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def unit(self) -> str:
        """Of a difference."""
        return " points" * self.percent

    @property
    def heading(self) -> str:
        return self.title[0].upper() + self.title[1:]

    def text(self, value: float | None) -> str:
        if value is None or math.isnan(value):
            return "-"
        return f"{value:.1%}" if self.percent else f"{value:,.{self.digits}f}"

    def amount(self, difference: float, sign: str = "") -> str:
        if math.isnan(difference):
            return "?"
        return format(
            *(100 * difference, f"{sign}.1f")
            if self.percent
            else (difference, f"{sign},.{self.digits}f")
        )

    def spread(self, values: Sequence[float]) -> str:
        """The mean, with the standard deviation if there are several."""
        more = f" ± {self.amount(float(np.std(values, ddof=1)))}" if len(values) > 1 else ""
        return self.amount(float(np.mean(values))) + more


def mean_of(values: np.ndarray) -> Estimate:
    return Estimate(float(values.mean()), values)


class TestSet(NamedTuple):
    """Records are in order of client. `subjects` numbers each client's own from 0."""

    sizes: np.ndarray
    subjects: np.ndarray | None = None

    def parts(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(self.sizes)[:-1])

    def units(self) -> Sequence[np.ndarray | None]:
        return [None] * len(self.sizes) if self.subjects is None else self.parts(self.subjects)


def estimated(metric: Metric, records: np.ndarray) -> Estimate | None:
    if not len(records):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of classes that a small client lacks
        found = metric.estimate(records)
    return found if found and math.isfinite(found.value) else None


def by_client(metric: Metric, records: np.ndarray, tests: TestSet) -> list[Estimate | None]:
    if len(tests.sizes) > metric.max_clients:
        return [None] * len(tests.sizes)
    return [estimated(metric, part) for part in tests.parts(records)]


def sampling_variance(influence: np.ndarray, subjects: np.ndarray | None) -> tuple[float, int]:
    """Of an estimate, NaN if it rests on one example or subject; and how many it rests on."""
    centred = (influence - influence.mean()) / len(influence)
    sums = centred if subjects is None else np.bincount(subjects, centred)
    count = len(sums)
    return float(sums @ sums) * count / (count - 1) if count > 1 else math.nan, count


def student(count: int) -> float:
    return float(stdtrit(count - 1, 0.975))


def summary(metric: Metric, records: np.ndarray, tests: TestSet) -> dict[str, Any]:
    """A metric's entry in results.json."""
    found = by_client(metric, records, tests)
    known, intervals = [], list[list[float] | None]()
    for estimate, subjects in zip(found, tests.units(), strict=True):
        if estimate is None:
            intervals.append(None)
            continue
        variance, count = sampling_variance(estimate.influence, subjects)
        known.append((estimate.value, variance))
        intervals.append(_interval(metric, estimate.value, variance, count))
    mean, interval, pooled = None, None, estimated(metric, records)
    if known:
        values, variances = np.array(known).T
        mean = float(values.mean())
        # A client with one example has no variance to show, and is given that between clients.
        margin = Z_95 * math.sqrt(np.nan_to_num(variances, nan=values.var()).sum()) / len(values)
        interval = np.clip([mean - margin, mean + margin], *metric.bounds).tolist()
    return {
        "mean": mean,
        "interval": interval,
        "pooled": pooled and pooled.value,
        "per_client": [estimate and estimate.value for estimate in found],
        "intervals": intervals,
    }


def _interval(metric: Metric, value: float, variance: float, count: int) -> list[float] | None:
    if math.isnan(variance):
        return None
    if metric.bounds != (0, 1):
        margin = student(count) * math.sqrt(variance)
        return np.clip([value - margin, value + margin], *metric.bounds).tolist()
    # Wilson's, for as many trials as have this variance. A perfect score keeps a width.
    trials = value * (1 - value) / variance if variance > 1e-12 and 0 < value < 1 else count
    pull = Z_95**2 / trials
    centre = (value + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    return np.clip([min(centre - margin, value), max(centre + margin, value)], 0, 1).tolist()
