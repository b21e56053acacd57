"""From a blend's out-of-fold outputs to its spread, and to each client's histogram of scores."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.data.federation import Federation
from aclmpi.data.spool import concatenate_inputs
from aclmpi.distributed.aggregator import Aggregator, Content, Label
from aclmpi.distributed.small_counts import merge_small_bins
from aclmpi.methods.intervals.quantile_fit import (
    find_knots,
    find_telling_inputs,
    fit_log_quantile,
    pooled_mean,
)
from aclmpi.methods.intervals.spread import Spread, input_terms, level_doubts, ramps
from aclmpi.methods.partial.blend import Blend
from aclmpi.methods.partial.member import FOLDS, BlendRows
from aclmpi.models.personal import input_options
from aclmpi.tasks.numeric import ERROR_EDGES, PREDICTION

HELD_OUT_ERRORS = Label("each client's histogram of its held-out errors", Content.COUNTS)
HELD_OUT_ROWS = Label("the number of rows on which intervals are calibrated", Content.SIZES)

# With fewer held-out rows than this, a spread would follow their luck.
MIN_ROWS = 100
# Ridge penalties, which amount to prior deviations of about 0.3 and 0.15 in the log spread.
RAMP_PENALTY = 3.0
INPUT_PENALTY = 12.0
# This share of the mean error is added to each, since an error of 0 has no logarithm.
LEAST_ERROR = 0.02
# What the clients' own weights add is measured on about so many rows.
SAMPLE_ROWS = 1000
VARIANCE_RATIOS = np.append(0, np.geomspace(1e-3, 1e4, 141))


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What a blend's intervals need. It is the same on every rank."""

    spread: Spread | None
    errors: np.ndarray  # each client's histogram of its out-of-fold errors, over their spreads


def calibrate(
    blend: Blend,
    outputs: Tensor,
    rows: BlendRows,
    is_held: np.ndarray,
    aggregator: Aggregator,
    *,
    fits_spread: bool,
) -> Calibration:
    """Return a blend's calibration, from its out-of-fold `outputs` for the rows that `is_held`.

    Every rank must call it.
    """
    task, federation = rows.data.task, rows.data.federation
    if not task.bins:
        return Calibration(spread=None, errors=np.zeros((len(federation.sizes), 0), np.int32))
    records = task.records(outputs, rows.rows.y[is_held]).numpy()
    errors = task.record_error_sizes(records)
    clients = rows.rows.clients[is_held]

    spread = None
    (row_count,) = aggregator.sum(HELD_OUT_ROWS, np.array([len(errors)]))
    if fits_spread and row_count >= MIN_ROWS:
        predictions = records[:, PREDICTION]
        fitted_sizes = _sizes_without_a_fold(federation.sizes)[clients]
        ratio = _find_variance_ratio(blend, rows, errors, aggregator)
        spread = _fit_spread(
            rows.rows.x[is_held],
            predictions,
            errors,
            sizes=fitted_sizes,
            variance_ratio=ratio,
            federation=federation,
            aggregator=aggregator,
        )
        x = federation.train.x[rows.places[is_held]]
        errors = errors / spread.of_rows(x, predictions, fitted_sizes)
    histograms = _count_by_client(errors, clients, federation)
    return Calibration(spread=spread, errors=aggregator.sum(HELD_OUT_ERRORS, histograms))


def _sizes_without_a_fold(sizes: np.ndarray) -> np.ndarray:
    """Return how many of each client's rows a model saw that held some of them out."""
    return sizes - np.ceil(sizes / FOLDS)


def _fit_spread(
    inputs: np.ndarray,
    predictions: np.ndarray,
    errors: np.ndarray,
    *,
    sizes: np.ndarray,
    variance_ratio: float,
    federation: Federation,
    aggregator: Aggregator,
) -> Spread:
    """Fit the errors' size by the prediction, and then also by the inputs that tell more."""
    doubts = level_doubts(sizes, variance_ratio)
    usual_doubt = pooled_mean(doubts, aggregator)
    errors = errors / np.sqrt(1 + doubts)
    errors += max(LEAST_ERROR * float(pooled_mean(errors, aggregator)), ERROR_EDGES[1])
    log_errors = np.log(errors)
    knots = find_knots(predictions, aggregator)
    terms = ramps(torch.from_numpy(predictions), torch.from_numpy(knots)).numpy()
    penalties = np.full(terms.shape[1], RAMP_PENALTY)
    centres = pooled_mean(terms, aggregator)
    intercept, weights = fit_log_quantile(terms - centres, log_errors, penalties, aggregator)

    scores = errors / np.exp(intercept + (terms - centres) @ weights)
    columns = find_telling_inputs(inputs, scores, aggregator)
    if len(columns):
        terms = np.hstack([terms, input_terms(torch.from_numpy(inputs[:, columns])).numpy()])
        penalties = np.append(penalties, np.full(2 * len(columns), INPUT_PENALTY))
        centres = pooled_mean(terms, aggregator)
        _, weights = fit_log_quantile(terms - centres, log_errors, penalties, aggregator)
    variances = np.exp(2 * (terms - centres) @ weights)
    return Spread(
        knots=knots,
        columns=columns,
        means=np.array(federation.encoding.mean)[columns],
        stds=np.array(federation.encoding.std)[columns],
        centres=centres,
        weights=weights,
        variance_ratio=np.array(variance_ratio),
        usual_doubt=usual_doubt,
        noise_variance=pooled_mean(variances, aggregator) / (1 + usual_doubt),
    )


def _find_variance_ratio(
    blend: Blend, rows: BlendRows, errors: np.ndarray, aggregator: Aggregator
) -> float:
    """Return the variance between clients over that within one.

    It is the ratio at which random intercepts would move the predictions as far, against their
    errors, as the clients' own weights do.
    """
    all_sizes = rows.data.federation.sizes
    moved = float(pooled_mean(np.square(_own_effects(blend, rows)), aggregator))
    left = float(pooled_mean(np.square(errors), aggregator))
    # A new client also differs from the mean of the known ones by that mean's own error.
    client_count = int(np.count_nonzero(all_sizes))
    moved *= (client_count + 1) / max(client_count - 1, 1)

    sizes, counts = np.unique(all_sizes[all_sizes > 0], return_counts=True)
    shares = sizes * counts / all_sizes.sum()
    ratios = VARIANCE_RATIOS[:, None]
    would_move = (ratios - level_doubts(sizes, ratios)) @ shares
    would_leave = (1 + level_doubts((sizes - 1).clip(1), ratios)) @ shares
    return float(np.interp(moved / max(left, 1e-12), would_move / would_leave, VARIANCE_RATIOS))


@torch.no_grad()
def _own_effects(blend: Blend, rows: BlendRows) -> np.ndarray:
    """Return, for a sample of the rows, how far their predictions are from a new client's.

    The sample goes by a row's client and its place there, so it is the same on any rank count.
    """
    data, federation = rows.data, rows.data.federation
    clients = rows.rows.clients
    stride = -(-int(federation.sizes.sum()) // SAMPLE_ROWS)
    is_sampled = (rows.places - data.train.first[clients] + clients) % stride == 0
    if not is_sampled.any():
        return np.zeros(0)
    x = data.inputs(data.train, data.on_device(rows.places[is_sampled]), **input_options(blend))
    own = blend(x, data.on_device(clients[is_sampled]))

    # A new client gets the mean of the groups' models, each weighted by its examples.
    blank = copy.deepcopy(blend)
    for values in blank.own_parameters().values():
        nn.init.zeros_(values)
    groups = blend.groups.cpu().numpy()
    _, members = np.unique(groups, return_index=True)
    by_group = (blank(x, data.on_device(np.full(len(x), member))) for member in members)
    shared = data.task.mix_outputs(by_group, np.bincount(groups, federation.sizes))
    return data.task.error_sizes(shared, data.task.predicted(own)).cpu().numpy()


def _count_by_client(scores: np.ndarray, clients: np.ndarray, federation: Federation) -> np.ndarray:
    """Return the histograms of this rank's scores, of shape (all clients, bins)."""
    bin_count = len(ERROR_EDGES) - 1
    bins = (np.searchsorted(ERROR_EDGES, scores, side="right") - 1).clip(0, bin_count - 1)
    histograms = np.zeros((len(federation.sizes), bin_count), np.int32)
    np.add.at(histograms, (clients, bins), 1)
    if federation.min_count > 1:
        for client in np.unique(clients):
            histograms[client] = merge_small_bins(histograms[client], federation.min_count)
    return histograms


def with_spreads(
    records_by_client: dict[int, np.ndarray], spread: Spread | None, federation: Federation
) -> dict[int, np.ndarray]:
    """Return the test records of some of this rank's clients, with a last column of spreads."""
    if spread is None or not records_by_client:
        return records_by_client
    slot_of_client = {client: slot for slot, client in enumerate(federation.mine.tolist())}
    clients = list(records_by_client)
    test_sizes = federation.test_sizes[clients]
    x = concatenate_inputs([federation.test.of(slot_of_client[client])[0] for client in clients])
    records = np.concatenate(list(records_by_client.values()))
    sizes = np.repeat(federation.shown_sizes[clients], test_sizes)
    spreads = spread.of_rows(x, records[:, PREDICTION], sizes).astype(records.dtype)
    parts = np.split(np.column_stack([records, spreads]), np.cumsum(test_sizes)[:-1])
    return dict(zip(clients, parts, strict=True))
