"""Scoring under disclosure control: each rank scores its own clients, and sends only summaries.

A client with fewer than `min_count` test examples or subjects is not scored at all.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from aclmpi.app.running.handout import HandedModel, TrainedMethod, hand_out
from aclmpi.app.running.preparation import Setup
from aclmpi.data.federation import Federation
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.methods.intervals.spread import SPREAD, Spread, read_spread
from aclmpi.storage.folder import RunFolder
from aclmpi.tasks.client_summaries import (
    ClientRecords,
    ClientSummary,
    gains_entry,
    metric_entry,
    summarise_gain,
    summarise_metric,
)
from aclmpi.tasks.decisions import DecisionCurve, decision_curve
from aclmpi.tasks.histograms import pooled_values, summed_weights
from aclmpi.tasks.metrics import Metric
from aclmpi.tasks.scores import BASELINES, leading_metric

CLIENT_METRICS = Label("each client's test scores, with their intervals", Content.STATISTIC)
CLIENT_GAINS = Label("each client's gain over a baseline, with its interval", Content.STATISTIC)
SCORE_SUMS = Label("sums over test examples, for the pooled scores", Content.STATISTIC)
DECISION_COUNTS = Label("a rank's test examples by risk, for the decision curve", Content.COUNTS)

OwnRecords = dict[int, ClientRecords]  # by client, of those that this rank scores


def score_locally(
    methods: Sequence[TrainedMethod],
    margins: Mapping[str, np.ndarray],
    setup: Setup,
    folder: RunFolder,
) -> dict[str, dict[str, Any]]:
    """Return each method's `metrics` and `gains` for results.json. Every rank must call it.

    `margins` has, by method, the error that each client's prediction intervals allow.
    """
    records = {
        method.name: _own_records(method, margins[method.name], setup, folder) for method in methods
    }
    return summarise_locally(records, setup)


def summarise_locally(records: Mapping[str, OwnRecords], setup: Setup) -> dict[str, dict[str, Any]]:
    """Return each method's scores for results.json, from this rank's records under that method.

    Every rank must call it.
    """
    task, federation = setup.data.task, setup.data.federation
    entries: dict[str, dict[str, Any]] = {
        name: {"metrics": _metric_entries(own, setup)} for name, own in records.items()
    }

    lead = leading_metric(task, federation.label_counts, entries)
    for name, entry in entries.items():
        baselines = [other for other in BASELINES if other in records and other != name]
        entry["gains"] = {
            baseline: _gains_entry(lead, records[name], records[baseline], setup)
            for baseline in baselines
        }
        curve = _decision_curve(records[name], setup)
        if curve:
            entry["decision_curve"] = curve._asdict()
    return entries


def _own_records(
    method: TrainedMethod, margins: np.ndarray, setup: Setup, folder: RunFolder
) -> OwnRecords:
    """Return the records of this rank's clients that are scored. Every rank must call it."""
    world, federation = setup.everyone.world, setup.data.federation
    slots = _scored_slots(federation, world)
    spread = world.aggregator.on_root(SPREAD, lambda: read_spread(folder, method.name))
    own = {}
    for numbers in method.batches():
        states = hand_out(method, numbers, setup, folder)
        with world.agreement():
            for number, state in states.items():
                model = HandedModel(method, number, state, setup)
                for client in slots.keys() & set(model.clients.tolist()):
                    slot, margin = slots[client], margins[client]
                    own[client] = _client_records(model, slot, setup, margin=margin, spread=spread)
    return own


def _scored_slots(federation: Federation, world: World) -> dict[int, int]:
    """Return the slot of each client that this rank loaded, and that has enough to be scored."""
    slots = {}
    for slot, keys in enumerate(federation.test_split_keys):
        client = int(federation.mine[slot])
        units = federation.test_sizes[client] if keys is None else len(np.unique(keys))
        if units >= world.aggregator.min_count:
            slots[client] = slot
    return slots


def _client_records(
    model: HandedModel, slot: int, setup: Setup, *, margin: float, spread: Spread | None
) -> ClientRecords:
    task, federation = setup.data.task, setup.data.federation
    client = int(federation.mine[slot])
    x, y = federation.test.of(slot)
    outputs = model.outputs(client, x)
    records = task.records(outputs, torch.from_numpy(y).to(outputs.device))
    margins = np.full(len(x), margin)
    if spread:
        predictions = task.predicted(outputs).cpu().numpy()
        margins *= spread.of_rows(x, predictions, federation.label_counts[client].sum())
    with_margin = task.with_margins(records.cpu().numpy(), margins)

    subjects = None
    keys = federation.test_split_keys[slot]
    if keys is not None:
        _, subjects = np.unique(keys, return_inverse=True)
    return ClientRecords(records=with_margin, subjects=subjects)


def _metric_entries(own: OwnRecords, setup: Setup) -> dict[str, Any]:
    """Return every metric's entry for one method. Every rank must call it."""
    pooled = _pooled_values(own, setup)
    entries = {}
    for metric in setup.data.task.metrics:
        summaries = {}
        if _has_client_values(metric, setup):
            summaries = {client: summarise_metric(metric, own[client]) for client in own}
        clients = _collect(CLIENT_METRICS, summaries, setup)
        entries[metric.name] = metric_entry(metric, clients, pooled=pooled.get(metric.name))
    return entries


def _pooled_values(own: OwnRecords, setup: Setup) -> dict[str, float]:
    """Return the metrics of all scored clients' examples together. Every rank must call it.

    Only their histograms' sums travel. A metric that does not follow from those is left out.
    """
    task, aggregator = setup.data.task, setup.everyone.world.aggregator
    histograms = task.score_histograms(exact=True)
    sums = np.zeros(sum(histogram.cell_count for histogram in histograms))
    for client in sorted(own):
        sums += summed_weights(histograms, own[client].records)
    return pooled_values(histograms, aggregator.sum(SCORE_SUMS, sums))


def _decision_curve(own: OwnRecords, setup: Setup) -> DecisionCurve | None:
    """Return that of all scored clients' examples, if the task has one. Every rank must call it."""
    task, aggregator = setup.data.task, setup.everyone.world.aggregator
    no_records = np.zeros((0, task.record_width + 1))
    counts = task.decision_counts(no_records)
    if counts is None:
        return None
    for client in own.values():
        counts += task.decision_counts(client.records)
    return decision_curve(aggregator.sum(DECISION_COUNTS, counts), min_count=aggregator.min_count)


def _gains_entry(
    metric: Metric, ours: OwnRecords, theirs: OwnRecords, setup: Setup
) -> dict[str, Any]:
    """Return what one method gains over another. Every rank must call it."""
    summaries = {}
    if _has_client_values(metric, setup):
        summaries = {
            client: summarise_gain(metric, ours[client], theirs[client]) for client in ours
        }
    return gains_entry(_collect(CLIENT_GAINS, summaries, setup))


def _has_client_values(metric: Metric, setup: Setup) -> bool:
    return len(setup.data.federation.names) <= metric.max_clients


def _collect(
    label: Label, own: dict[int, ClientSummary | None], setup: Setup
) -> list[ClientSummary | None]:
    """Return every client's summary, in the clients' order. Every rank must call it."""
    summaries: dict[int, ClientSummary | None] = {}
    for of_rank in setup.everyone.world.aggregator.collect(label, own):
        summaries |= of_rank
    return [summaries.get(client) for client in range(len(setup.data.federation.names))]
