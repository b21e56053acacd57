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
SHARE_BOUNDS = (0, 1)


class Estimate(NamedTuple):
    """A metric's value on some examples, and each example's influence on it."""

    value: float
    influence: np.ndarray


class Metric(NamedTuple):
    """A score of some examples: how it is computed, and how it is shown."""

    name: str  # its key in results.json
    title: str  # as it reads inside a sentence
    # Takes records, with their intervals' margin as a last column. Gives None where undefined.
    estimate: Callable[[np.ndarray], Estimate | None]
    higher_is_better: bool = True
    bounds: tuple[float, float] = SHARE_BOUNDS
    percent: bool = False  # whether it is shown so, and its differences in points
    digits: int = 3
    max_clients: float = math.inf  # above this, only all clients' examples together have a value

    @property
    def sign(self) -> int:
        """The factor that makes a higher value the better one."""
        return 1 if self.higher_is_better else -1

    @property
    def unit(self) -> str:
        """What follows a difference in a sentence."""
        return " points" if self.percent else ""

    @property
    def heading(self) -> str:
        """The title with a capital letter."""
        return self.title[0].upper() + self.title[1:]

    def text(self, value: float | None) -> str:
        """Return a value as it is shown, or a dash if there is none."""
        if value is None or math.isnan(value):
            return "-"
        return f"{value:.1%}" if self.percent else f"{value:,.{self.digits}f}"

    def amount(self, difference: float, sign: str = "") -> str:
        """Return a difference without its unit. A `sign` of "+" marks positive ones too."""
        if math.isnan(difference):
            return "?"
        if self.percent:
            return f"{100 * difference:{sign}.1f}"
        return f"{difference:{sign},.{self.digits}f}"

    def spread(self, values: Sequence[float]) -> str:
        """Return the mean of some values, with their standard deviation if there are several."""
        mean = self.amount(float(np.mean(values)))
        if len(values) < 2:
            return mean
        return f"{mean} ± {self.amount(float(np.std(values, ddof=1)))}"


def mean_of(values: np.ndarray) -> Estimate:
    """Return the estimate of a metric that is the mean of a value for each example."""
    return Estimate(float(values.mean()), values)


class TestSet(NamedTuple):
    """How records, which are in order of client, divide among the clients and their subjects."""

    sizes: np.ndarray
    subjects: np.ndarray | None = None  # of each record, numbered from 0 within its client

    def parts(self, values: np.ndarray) -> list[np.ndarray]:
        """Return each client's part of an array with an entry for each record."""
        return np.split(values, np.cumsum(self.sizes)[:-1])

    def subjects_by_client(self) -> Sequence[np.ndarray | None]:
        """Return each client's records' subjects, or None where rows are independent."""
        if self.subjects is None:
            return [None] * len(self.sizes)
        return self.parts(self.subjects)


class SamplingError(NamedTuple):
    """How much an estimate would vary over test sets."""

    variance: float  # NaN if it rests on one example or subject
    units: int  # the examples or subjects that it rests on

    @property
    def margin(self) -> float:
        """Half the width of Student's 95% interval."""
        return float(stdtrit(self.units - 1, 0.975)) * math.sqrt(self.variance)


def estimate_of(metric: Metric, records: np.ndarray) -> Estimate | None:
    """Return the metric of these records, or None where it has no finite value."""
    if not len(records):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of classes that a small client lacks
        estimate = metric.estimate(records)
    if estimate is None or not math.isfinite(estimate.value):
        return None
    return estimate


def by_client(metric: Metric, records: np.ndarray, tests: TestSet) -> list[Estimate | None]:
    """Return the metric of each client's records."""
    if len(tests.sizes) > metric.max_clients:
        return [None] * len(tests.sizes)
    return [estimate_of(metric, part) for part in tests.parts(records)]


def sampling_error(influence: np.ndarray, subjects: np.ndarray | None) -> SamplingError:
    """Return the error of an estimate with these influences. A subject's rows count as one."""
    contributions = (influence - influence.mean()) / len(influence)
    if subjects is not None:
        contributions = np.bincount(subjects, contributions)
    count = len(contributions)
    if count < 2:
        return SamplingError(math.nan, count)
    return SamplingError(float(contributions @ contributions) * count / (count - 1), count)


def summary(metric: Metric, records: np.ndarray, tests: TestSet) -> dict[str, Any]:
    """Return a metric's entry in results.json."""
    estimates = by_client(metric, records, tests)
    values = []
    variances = []
    intervals: list[list[float] | None] = []
    for estimate, subjects in zip(estimates, tests.subjects_by_client(), strict=True):
        if estimate is None:
            intervals.append(None)
            continue
        error = sampling_error(estimate.influence, subjects)
        values.append(estimate.value)
        variances.append(error.variance)
        intervals.append(_client_interval(metric, estimate.value, error))

    pooled = estimate_of(metric, records)
    return {
        "mean": float(np.mean(values)) if values else None,
        "interval": _interval_of_mean(metric, np.array(values), np.array(variances)),
        "pooled": pooled.value if pooled else None,
        "per_client": [estimate.value if estimate else None for estimate in estimates],
        "intervals": intervals,
    }


def _interval_of_mean(
    metric: Metric, values: np.ndarray, variances: np.ndarray
) -> list[float] | None:
    if not len(values):
        return None
    # A client with one example has no variance to show, and is given that between clients.
    variances = np.nan_to_num(variances, nan=values.var())
    mean = float(values.mean())
    margin = Z_95 * math.sqrt(variances.sum()) / len(values)
    return np.clip([mean - margin, mean + margin], *metric.bounds).tolist()


def _client_interval(metric: Metric, value: float, error: SamplingError) -> list[float] | None:
    if math.isnan(error.variance):
        return None
    if metric.bounds == SHARE_BOUNDS:
        return _wilson_interval(value, error)
    return np.clip([value - error.margin, value + error.margin], *metric.bounds).tolist()


def _wilson_interval(share: float, error: SamplingError) -> list[float]:
    """Return Wilson's interval, for as many trials as have this variance.

    Unlike Student's, it keeps a width at a perfect score.
    """
    trials: float = error.units
    if error.variance > 1e-12 and 0 < share < 1:
        trials = share * (1 - share) / error.variance
    pull = Z_95**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    ends = [min(centre - margin, share), max(centre + margin, share)]
    return np.clip(ends, *SHARE_BOUNDS).tolist()
