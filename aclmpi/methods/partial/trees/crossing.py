"""Finding a few columns whose values together mark rows that have an effect in common.

Year, month and day are an example: each says little alone, but one day's rows share its weather.
Trees would take thousands of splits to tell all days apart. A *crossing* of such columns has a
*cell* for each combination of their bins, and `effects` gives each cell a shrunken mean.

A crossing is judged by the marginal likelihood of the residuals under those means. The search
begins with all pairs of columns, and adds one column at a time to the best few.
"""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from aclmpi.distributed.aggregator import Aggregator, Content, Label
from aclmpi.methods.partial.trees.effects import Layout
from aclmpi.methods.partial.trees.newton import Quadratic

# A column with fewer bins is a flag, and one with more is a measurement.
BIN_RANGE = (3, 64)
MAX_CANDIDATES = 32
MAX_CELLS = 2**18
MIN_ROWS = 1000
BEAM_WIDTH = 3
# The variances of a cell's mean that are tried, in units of the noise.
VARIANCES = np.geomspace(0.01, 30, 8)

# Gains are in the log likelihood of a row. The search goes on only while it has this much.
MIN_GAIN_TO_SEARCH = 0.002
# Trees soon learn so few cells. A crossing must gain this much over any that has no more.
FEW_CELLS = 100
MIN_GAIN = 0.03

CELL_SUMS = Label("the residuals and weights in each cell of some columns", Content.STATISTIC)
GAINS = Label("how much of the residuals the cells of some columns explain", Content.STATISTIC)


class Crossing(NamedTuple):
    """Some columns, and what the means of their cells would gain."""

    columns: tuple[int, ...]
    gain: float
    filled_cells: int
    variances: np.ndarray  # of a cell's mean, for each output


def cell_strides(columns: tuple[int, ...], bin_counts: np.ndarray) -> np.ndarray:
    """Return what each column's bin is multiplied by, so that the sum is the number of a cell."""
    counts = bin_counts[list(columns)].astype(np.int64)
    strides = np.zeros(len(bin_counts), np.int64)
    strides[list(columns)] = np.cumprod(counts) // counts
    return strides


def count_cells(columns: tuple[int, ...], bin_counts: np.ndarray) -> int:
    """Return the number of all cells of these columns, with or without rows."""
    return int(np.prod(bin_counts[list(columns)], dtype=np.int64))


def find_cells(columns: tuple[int, ...], bins: np.ndarray, bin_counts: np.ndarray) -> np.ndarray:
    """Return each row's cell. `bins` is (columns, rows)."""
    strides = cell_strides(columns, bin_counts)
    cells = np.zeros(bins.shape[1], np.int64)
    for column in columns:
        cells += strides[column] * bins[column].astype(np.int64)
    return cells


def with_cells(
    layout: Layout, columns: tuple[int, ...], bins: np.ndarray, bin_counts: np.ndarray
) -> Layout:
    """Return the layout with a crossing as one more coded column, after the others."""
    if not columns:
        return layout
    cell_count = count_cells(columns, bin_counts)
    codes = len(layout.column_of_code) + find_cells(columns, bins, bin_counts)
    return replace(
        layout,
        codes=np.vstack([layout.codes, codes]),
        column_of_code=np.append(layout.column_of_code, np.full(cell_count, len(layout.codes))),
        has_mean=np.append(layout.has_mean, np.ones(cell_count, bool)),
    )


def find_crossing(
    bins: np.ndarray, bin_counts: np.ndarray, loss: Quadratic, aggregator: Aggregator
) -> Crossing | None:
    """Return the crossing that is worth a mean for each cell, if any is.

    A row with a precision of 0 has no say. Every rank must call it, and all get the same answer.
    """
    candidates = _choose_candidates(bin_counts)
    if len(candidates) < 2:
        return None
    judge = _Judge.of(bins, bin_counts, loss, aggregator)
    if judge.row_count < MIN_ROWS:
        return None

    tried = _search(judge, candidates)
    best = max(tried, key=lambda crossing: crossing.gain)
    if best.gain < MIN_GAIN:
        return None
    rivals = [crossing.gain for crossing in tried if crossing.filled_cells <= FEW_CELLS]
    rivals.append(judge.gain_of_single_rows())
    return best if best.gain - max(rivals) >= MIN_GAIN else None


def _choose_candidates(bin_counts: np.ndarray) -> list[int]:
    fewest, most = BIN_RANGE
    discrete = np.flatnonzero((fewest <= bin_counts) & (bin_counts <= most))
    finest_first = discrete[np.argsort(-bin_counts[discrete], kind="stable")]
    return sorted(finest_first[:MAX_CANDIDATES].tolist())


def _search(judge: "_Judge", candidates: list[int]) -> list[Crossing]:
    """Return all the crossings that a beam search tries. It ends when no column adds a gain."""
    tried: list[Crossing] = []
    best_gain = MIN_GAIN_TO_SEARCH
    proposals: set[tuple[int, ...]] = set(itertools.combinations(candidates, 2))
    while proposals:
        crossings = sorted(judge.assess(sorted(proposals)), key=lambda crossing: -crossing.gain)
        tried += crossings
        if crossings[0].gain <= best_gain:
            break
        best_gain = crossings[0].gain
        widened = {
            tuple(sorted((*crossing.columns, column)))
            for crossing in crossings[:BEAM_WIDTH]
            for column in set(candidates) - set(crossing.columns)
        }
        proposals = {each for each in widened if count_cells(each, judge.bin_counts) <= MAX_CELLS}
    return tried


@dataclass(frozen=True, kw_only=True)
class _Judge:
    """Assesses crossings on the rows of all ranks. Every rank must make every call."""

    bins: np.ndarray
    bin_counts: np.ndarray
    weights: np.ndarray  # (outputs, rows)
    weighted_residuals: np.ndarray
    squares: np.ndarray  # for each output, the weighted squares of all ranks' residuals
    row_count: int
    aggregator: Aggregator

    @classmethod
    def of(
        cls, bins: np.ndarray, bin_counts: np.ndarray, loss: Quadratic, aggregator: Aggregator
    ) -> "_Judge":
        is_used = loss.precisions[0] > 0
        weights = loss.precisions[:, is_used]
        residuals = loss.residuals[:, is_used]
        own_totals = np.append((weights * residuals**2).sum(1), is_used.sum())
        totals = aggregator.sum(CELL_SUMS, own_totals)
        return cls(
            bins=np.ascontiguousarray(bins[:, is_used]),
            bin_counts=bin_counts,
            weights=weights,
            weighted_residuals=weights * residuals,
            squares=totals[:-1].clip(np.finfo(float).tiny),
            row_count=round(totals[-1]),
            aggregator=aggregator,
        )

    def assess(self, proposals: list[tuple[int, ...]]) -> list[Crossing]:
        """Return the crossing of each tuple of columns, with exactly the same gain on all ranks."""
        return self.aggregator.broadcast(GAINS, [self._assess(columns) for columns in proposals])

    def gain_of_single_rows(self) -> float:
        """Return the gain of a cell for each row, which can only take up uneven noise."""
        terms = _likelihood_terms(self.weighted_residuals, self.weights)
        gains = self._gains(self.aggregator.sum(CELL_SUMS, terms))
        return self.aggregator.broadcast(GAINS, float(gains.max(0).sum()))

    def _assess(self, columns: tuple[int, ...]) -> Crossing:
        cells = find_cells(columns, self.bins, self.bin_counts)
        cell_count = count_cells(columns, self.bin_counts)
        summed = (*self.weighted_residuals, *self.weights)
        own_sums = np.array([np.bincount(cells, each, cell_count) for each in summed], float)
        sums, weights = np.split(self.aggregator.sum(CELL_SUMS, own_sums), 2)

        filled = np.flatnonzero(weights[0])
        gains = self._gains(_likelihood_terms(sums[:, filled], weights[:, filled]))
        return Crossing(
            columns=columns,
            gain=float(gains.max(0).sum()),
            filled_cells=len(filled),
            variances=VARIANCES[gains.argmax(0)],
        )

    def _gains(self, terms: np.ndarray) -> np.ndarray:
        """Return the gains (variances, outputs), with the noise's variance at its likeliest."""
        explained, log_determinants = terms
        return -(np.log1p(-explained / self.squares) + log_determinants / self.row_count) / 2


def _likelihood_terms(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the squares that the cells' means explain, and the log determinant of their rows.

    `sums` and `weights` are (outputs, cells). The result is (2, variances, outputs).
    """
    variances = VARIANCES[:, None, None]
    explained = (sums**2 / (weights + 1 / variances)).sum(2)
    return np.stack([explained, np.log1p(variances * weights).sum(2)])
