"""Whether new inputs are like the training data, by a few measures of each example.

A run stores each measure's usual range. Warnings are for a wrong unit or a wrong kind of file;
a subtler change of the distribution goes unnoticed.
"""

import itertools
from typing import NamedTuple

import numpy as np

from aclmpi.data.features.columns import Feature
from aclmpi.data.features.encoding import Encoding
from aclmpi.data.spool import Inputs, in_blocks
from aclmpi.distributed.quantiles import quantiles
from aclmpi.distributed.world import World

# About so many training examples are measured.
SAMPLE_SIZE = 20_000
# Vectors with more inputs than this are measured only by their overall size.
MAX_COLUMNS = 256
# The name of the measure that is an example's mean absolute input.
OVERALL_SIZE = "the size of the inputs"
SMALL_QUANTILE = 0.02
# Of a step of rounding. A value that is only this far past a step is float32's doing.
ROUNDING_SLACK = 1e-4

# How far beyond the training range a value is odd, in widths of that range: on its own, and if
# more than MANY of the examples are as far out.
FAR = 10.0
OUTSIDE = 0.5
MANY = 0.25
# Fewer examples than this may all be small by chance.
MIN_ROWS = 5
MAX_FINDINGS = 3
# Past the end of a range, in its widths: for a date or for MANY values, and for any one value of
# a column without tails. That is one whose range is at most so many deviations, as years' is.
JUST_OUTSIDE = 0.05
CLEARLY_OUTSIDE = 0.1
TAILLESS_WIDTH = 4.5


class UsualRange(NamedTuple):
    """What one measure was in training. A run stores it as a list, in this order."""

    low: float
    high: float
    small_size: float  # the SMALL_QUANTILE of the absolute values
    median_size: float


def sample_rows(starts: np.ndarray, total: int) -> np.ndarray:
    """Return the rows to measure, of clients that begin at `starts` and all ranks' `total` rows.

    They are taken at even steps within each client, so they are the same on any number of ranks.
    """
    step = -(-total // SAMPLE_SIZE)
    rows_by_client = [np.arange(start, end, step) for start, end in itertools.pairwise(starts)]
    return np.concatenate([np.zeros(0, np.int64), *rows_by_client])


def find_usual_ranges(x: Inputs, encoding: Encoding, world: World) -> dict[str, list[float]]:
    """Return each measure's `UsualRange` over all ranks' examples. Every rank must call it."""
    measures = _measure(x, encoding)
    if not measures:
        return {}
    values = np.column_stack(list(measures.values()))
    # One search serves both the values and their sizes, as each round of it is a collective.
    shares = np.array([0, 1, SMALL_QUANTILE, 0.5])
    # Quantiles keep few digits, which a year or a date would spend on its distance from 0.
    means = {_column_name(feature): feature.mean for feature in encoding.features}
    centres = np.array([means.get(name, 0.0) for name in measures])
    found = quantiles(np.hstack([values - centres, np.abs(values)]), shares, world).astype(float)
    of_values, of_sizes = np.split(found, 2)
    least, greatest, _, _ = of_values.T + centres
    _, _, small_sizes, median_sizes = of_sizes.T

    # The ends are rounded outwards, so that they are no one's own values.
    grain = 10 ** np.floor(np.log10((greatest - least).clip(1e-30)) - 1)
    lows = np.floor(least / grain + ROUNDING_SLACK) * grain
    highs = np.ceil(greatest / grain - ROUNDING_SLACK) * grain

    ranges = {}
    for index, name in enumerate(measures):
        usual = UsualRange(
            low=_round_to_digits(lows[index], 8),
            high=_round_to_digits(highs[index], 8),
            small_size=_round_to_digits(small_sizes[index], 2),
            median_size=_round_to_digits(median_sizes[index], 2),
        )
        ranges[name] = list(usual)
    return ranges


def drift_warnings(x: np.ndarray, encoding: Encoding, usual: dict[str, list[float]]) -> list[str]:
    """Return warnings if the inputs `x` are unlike the training data, or lie past its end.

    `usual` is what `find_usual_ranges` gave. Where a run has none, as a private one does not, a
    table's means and deviations stand in.
    """
    ranges = {name: UsualRange(*stored) for name, stored in usual.items()}
    if not ranges:
        ranges = _ranges_from_moments(encoding.features)

    features = {_column_name(feature): feature for feature in encoding.features}
    unlike = []
    past_the_end = []
    for name, values in _measure(x, encoding).items():
        if name not in ranges:
            continue
        feature = features.get(name)
        is_date = feature is not None and feature.is_date
        find_odd = _odd_overall_sizes if name == OVERALL_SIZE else _odd_column_values
        odd = find_odd(values, ranges[name])
        if odd.any() and not is_date:
            unlike.append(_describe(name, values, odd, ranges[name], is_date=False))
        elif feature:
            beyond = _past_the_end(values, ranges[name], feature)
            if beyond.any():
                past_the_end.append(_describe(name, values, beyond, ranges[name], is_date=is_date))

    warnings = []
    if unlike:
        warnings.append(
            "Warning: these inputs are unlike the training data, so the model may be far off: "
            f"{_first_few(unlike)}. Check their units."
        )
    if past_the_end:
        warnings.append(
            "Warning: these inputs lie past the end of the training data, where a trend may not "
            f"be carried on and an interval may not hold: {_first_few(past_the_end)}."
        )
    return warnings


def _describe(
    name: str, values: np.ndarray, odd: np.ndarray, usual: UsualRange, *, is_date: bool
) -> str:
    """Return a phrase that sets a measure's `odd` values against its usual range."""
    typical = np.median(values[odd])
    if is_date:
        shown = [np.datetime64(round(days), "D") for days in (typical, usual.low, usual.high)]
        about, low, high = map(str, shown)
    else:
        digits = 3 if abs(typical) < 1000 else 4  # so that a year is not rounded
        about, low, high = f"{typical:.{digits}g}", f"{usual.low:g}", f"{usual.high:g}"
    return (
        f"{name} is about {about} in {odd.sum():,} of {len(values):,} examples, "
        f"and ran from {low} to {high}"
    )


def _first_few(findings: list[str]) -> str:
    shown = findings[:MAX_FINDINGS]
    if len(findings) > MAX_FINDINGS:
        shown.append(f"and so on for {len(findings) - MAX_FINDINGS} more")
    return "; ".join(shown)


def _past_the_end(values: np.ndarray, usual: UsualRange, feature: Feature) -> np.ndarray:
    """Return a mask of the values beyond a column's range, unless they may be its usual tail."""
    beyond = _widths_beyond(values, usual)
    is_outside = beyond > JUST_OUTSIDE
    if feature.is_date or is_outside.mean() > MANY:
        return is_outside
    has_no_tails = usual.high - usual.low <= TAILLESS_WIDTH * feature.std
    return (beyond > CLEARLY_OUTSIDE) & has_no_tails


def _measure(x: Inputs, encoding: Encoding) -> dict[str, np.ndarray]:
    """Return, by name, each measure's value for each example, in the user's units."""
    if "features" in encoding.reader:
        return _numeric_columns(np.asarray(x), encoding)
    if encoding.text or "backbone" in encoding.reader:
        return {}

    sizes = [np.abs(block.reshape(len(block), -1), dtype=float).mean(1) for block in in_blocks(x)]
    measures = {OVERALL_SIZE: np.concatenate([np.zeros(0), *sizes])}
    if x.ndim == 2 and x.shape[1] <= MAX_COLUMNS:
        for index, column in enumerate(np.asarray(x).T):
            measures[f"input {index}"] = column
    return measures


def _numeric_columns(x: np.ndarray, encoding: Encoding) -> dict[str, np.ndarray]:
    """Return a table's numbers and the days of its dates, with their standardisation undone."""
    return {
        _column_name(feature): x[:, places.start].astype(float) * feature.std + feature.mean
        for feature, places in encoding.feature_inputs
        if feature.is_number or "trend" in (feature.date_parts or [])
    }


def _column_name(feature: Feature) -> str:
    return f"column '{feature.name}'"


def _ranges_from_moments(features: list[Feature]) -> dict[str, UsualRange]:
    """Return, for each of a table's columns, the range of three deviations about its mean."""
    ranges = {}
    for feature in features:
        reach = 3 * feature.std
        ranges[_column_name(feature)] = UsualRange(
            low=feature.mean - reach, high=feature.mean + reach, small_size=0, median_size=0
        )
    return ranges


def _odd_column_values(values: np.ndarray, usual: UsualRange) -> np.ndarray:
    """Return a mask of the values that are out of range; or of all, if all are far too small."""
    sizes = np.abs(values)
    if len(values) >= MIN_ROWS:
        all_tiny = 0 < sizes.max() < usual.median_size / 10
        if all_tiny and np.median(sizes) < usual.small_size:
            return np.ones(len(values), bool)
    return _out_of_range(_widths_beyond(values, usual))


def _odd_overall_sizes(sizes: np.ndarray, usual: UsualRange) -> np.ndarray:
    """Return a mask of the examples whose inputs are far too large or far too small.

    A few blank examples are no sign of a wrong unit, so small ones count only if there are many.
    """
    beyond = _widths_beyond(sizes, usual)
    tiny = sizes < min(usual.small_size / 5, usual.median_size / 20)
    odd = _out_of_range(beyond) | tiny
    if odd.mean() > MANY:
        return odd
    return odd & (beyond > FAR)


def _widths_beyond(values: np.ndarray, usual: UsualRange) -> np.ndarray:
    """Return how far each value lies outside the usual range, in widths of that range."""
    # A constant has no width, so its size serves; nothing is far from a constant 0.
    width = (usual.high - usual.low) or abs(usual.high) or np.inf
    return np.maximum(usual.low - values, values - usual.high) / width


def _out_of_range(widths_beyond: np.ndarray) -> np.ndarray:
    outside = widths_beyond > OUTSIDE
    if outside.mean() > MANY:
        return outside
    return widths_beyond > FAR


def _round_to_digits(value: float, significant_digits: int) -> float:
    return float(f"{value:.{significant_digits}g}")
