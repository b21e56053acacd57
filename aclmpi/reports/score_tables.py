"""A report's tables of scores: by method, by metric and by client."""

from dataclasses import dataclass

import numpy as np

from aclmpi.tasks.gains import Gains
from aclmpi.tasks.metrics import Metric
from aclmpi.tasks.scores import Scores

# With more clients than this, only the worst few are shown, and the rest are folded away.
MAX_CLIENTS_UNFOLDED = 40
WORST_CLIENTS_SHOWN = 10
# The clients whose every metric is listed.
MAX_METRIC_ROWS = 500

# A gain's bar is placed in percent of its cell, in whose middle the gain is 0.
BAR_CENTRE = 50
BAR_REACH = 48


@dataclass(frozen=True, kw_only=True)
class MethodGain:
    """What a method gains over training alone."""

    text: str  # the mean over the clients, and half the width of its interval
    share_gaining: float  # of the scored clients
    worst: float


@dataclass(frozen=True, kw_only=True)
class MethodRow:
    """One method's score by the leading metric."""

    name: str
    models: int
    mean: float
    worst_client: float
    gain: MethodGain | None


def method_row(scores: Scores, method: str, gains: Gains | None) -> MethodRow:
    """Return a method's row, given its `gains` over training alone if it has any."""
    gain = None
    if gains is not None:
        gain = MethodGain(
            text=_mean_gain_text(gains, scores.lead),
            share_gaining=(gains.gain > 0).sum() / np.isfinite(gains.gain).sum(),
            worst=np.nanmin(gains.gain),
        )
    return MethodRow(
        name=method,
        models=scores.run.methods[method]["models"],
        mean=scores.mean(method, scores.lead),
        worst_client=scores.worst(method, scores.lead),
        gain=gain,
    )


def _mean_gain_text(gains: Gains, metric: Metric) -> str:
    if np.isnan(gains.mean):
        return "not known"
    mean = metric.amount(gains.mean, sign="+")
    return mean if np.isnan(gains.margin) else f"{mean} ± {metric.amount(gains.margin)}"


@dataclass(frozen=True)
class MetricCell:
    """A metric's value, its interval and its noise, as text."""

    value: str
    interval: str
    noise: str  # the deviation that privacy added; blank for an exact value


@dataclass(frozen=True, kw_only=True)
class MetricTables:
    """Every metric with its interval: each method's mean, and one method's value by client."""

    headings: list[str]
    by_method: dict[str, list[MetricCell]]
    by_client: dict[str, list[MetricCell]]  # of the first clients only, if there are many
    client_count: int


def metric_tables(scores: Scores, method: str) -> MetricTables:
    """Return the tables of the metrics for which `method` has a mean."""
    run = scores.run
    by_method: dict[str, list[MetricCell]] = {name: [] for name in run.methods}
    by_client: dict[str, list[MetricCell]] = {name: [] for name in run.clients[:MAX_METRIC_ROWS]}
    headings = []
    for metric in scores.metrics.values():
        if not np.isfinite(scores.mean(method, metric)):
            continue
        headings.append(metric.heading)
        for name, cells in by_method.items():
            summary = scores.summary(name, metric)
            noise = scores.noise(name, metric)
            cells.append(_metric_cell(metric, summary["mean"], summary["interval"], noise))
        summary = scores.summary(method, metric)
        noises = scores.client_noises(method, metric)
        for client, cells in enumerate(by_client.values()):
            value, interval = summary["per_client"][client], summary["intervals"][client]
            cells.append(_metric_cell(metric, value, interval, noises[client]))
    return MetricTables(
        headings=headings, by_method=by_method, by_client=by_client, client_count=len(run.clients)
    )


def _metric_cell(
    metric: Metric, value: float | None, interval: list[float] | None, noise: float
) -> MetricCell:
    interval_text = ""
    if interval:
        low, high = interval
        interval_text = f"{metric.text(low)} to {metric.text(high)}"
    noise_text = ""
    if value is not None and noise != 0:
        noise_text = metric.amount(noise) + metric.unit
    return MetricCell(metric.text(value), interval_text, noise_text)


@dataclass(frozen=True, kw_only=True)
class ClientGain:
    """What a client gains over training alone, with its interval and where to draw those."""

    value: float
    low: float
    high: float
    tone: str  # a class of the style sheet
    value_position: float  # these three are in percent of the cell's width
    low_position: float
    high_position: float


@dataclass(frozen=True, kw_only=True)
class ClientRow:
    """One client's sizes, and its score under each compared method."""

    name: str
    group: int
    training_examples: int
    test_examples: int
    scores: list[float | None]
    gain: ClientGain | None


@dataclass(frozen=True, kw_only=True)
class ClientTable:
    """All clients' rows, the worst first."""

    methods: list[str]
    has_gains: bool
    shown: list[ClientRow]
    folded: list[ClientRow]


def client_table(
    scores: Scores, method: str, *, compared: list[str], gains: Gains | None
) -> ClientTable:
    """Return the clients in order of their `gains`, or without those, of their scores."""
    run = scores.run
    groups = run.groups(method)
    values_by_method = [scores.summary(name, scores.lead)["per_client"] for name in compared]
    if gains is None:
        ranking = scores.merits(method, scores.lead)
        client_gains: list[ClientGain | None] = [None] * len(run.clients)
    else:
        ranking = gains.gain
        client_gains = _client_gains(gains)

    rows = [
        ClientRow(
            name=run.clients[client],
            group=groups[client],
            training_examples=run.label_counts[client].sum(),
            test_examples=scores.tests.sizes[client],
            scores=[values[client] for values in values_by_method],
            gain=client_gains[client],
        )
        for client in np.argsort(ranking, kind="stable")
    ]
    shown = len(rows) if len(rows) <= MAX_CLIENTS_UNFOLDED else WORST_CLIENTS_SHOWN
    return ClientTable(
        methods=compared, has_gains=gains is not None, shown=rows[:shown], folded=rows[shown:]
    )


def _client_gains(gains: Gains) -> list[ClientGain | None]:
    """Return each client's gain, or None if it has none. All bars are drawn to one scale."""
    largest = max(np.nanmax(np.abs([gains.gain, gains.low, gains.high])), 1e-9)

    def position(value: float) -> float:
        return round(BAR_CENTRE + BAR_REACH * value / largest, 1)

    client_gains: list[ClientGain | None] = []
    for value, low, high in zip(gains.gain, gains.low, gains.high, strict=True):
        if not np.isfinite(value):
            client_gains.append(None)
            continue
        gain = ClientGain(
            value=value,
            low=low,
            high=high,
            tone=_tone(low, high),
            value_position=position(value),
            # An interval that is unknown, and so NaN, is drawn across the whole cell.
            low_position=position(np.fmax(low, -largest)),
            high_position=position(np.fmin(high, largest)),
        )
        client_gains.append(gain)
    return client_gains


def _tone(low: float, high: float) -> str:
    if low > 0:
        return "gain"
    if high < 0:
        return "loss"
    return "neutral"
