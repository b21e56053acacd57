"""What the report of one run says."""

from typing import Any

import numpy as np
import yaml

from aclmpi.errors import listing
from aclmpi.methods.registry import answering, method_of
from aclmpi.reports import figures
from aclmpi.reports.diagnostics import diagnostics
from aclmpi.reports.guarantee import guarantee
from aclmpi.reports.partners import partners
from aclmpi.reports.verdict import verdict
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.gains import Gains
from aclmpi.tasks.metrics import Metric
from aclmpi.tasks.scores import Scores

MAX_GROUPS_LISTED = 30
MAX_ROWS_OPEN = 40
MAX_METRIC_ROWS = 500


def single(run: StoredRun) -> dict[str, Any]:
    method = answering(run)
    groups = run.groups(method)
    page: dict[str, Any] = {
        "title": run.path.resolve().name,
        "method": method,
        "answer": verdict(run, method),
        "guarantee": guarantee(run),
        "notes": [
            *run.results["notes"],
            *(f"{m}: {n}" for m, p in run.plans.items() for n in p["notes"]),
        ],
        "groups": _group_rows(run, method, groups),
        "group_count": groups.max() + 1,
        "warm": run.plans[method]["warm"],
        "in_part": run.pools_in_part(method),
        "blend": run.methods[method].get("blend"),
        "partners": partners(run, method, groups),
        "phases": _phases(run),
        "environment": run.results["environment"],
        "config": yaml.safe_dump(run.config.as_dict(), sort_keys=False, allow_unicode=True),
        "trained": run.trained,
    }
    if run.trained:
        scores = Scores(run)
        others = [name for name in run.methods if name != "local" and "local" in run.methods]
        gains = {name: scores.gains(name, "local") for name in others}
        gains = {name: found for name, found in gains.items() if np.isfinite(found.mean)}
        compared = [name for name in run.methods if name in ("local", "centralized", method)]
        drawn = {
            name: scores.records(name) for name in [method, *compared] if not run.config.anonymous
        }
        many = method in gains and len(groups) > MAX_ROWS_OPEN
        page |= {
            "lead": scores.lead,
            "methods": [_method_row(scores, name, gains.get(name)) for name in run.methods],
            "metrics": _metric_tables(scores, method) if scores.complete else None,
            "clients": drawn and _client_rows(scores, method, compared, gains.get(method)),
            "gain_figure": figures.gains(gains[method], scores.lead) if many else None,
            "diagnostics": drawn and diagnostics(scores.task, drawn),
            "curves": _curves(run, scores.task.curve),
        }
    return page


def _group_rows(run: StoredRun, method: str, groups: np.ndarray) -> list[dict[str, Any]]:
    # A round-based method's plan does not hold what its models were averaged from.
    weights = None if method_of(method).rounds else run.model_weights(method, len(groups))
    models = dict(zip(groups, run.methods[method]["groups"], strict=True))
    examples = np.bincount(groups, run.label_counts.sum(1)).astype(int)
    largest = np.sort(np.argsort(-np.bincount(groups), kind="stable")[:MAX_GROUPS_LISTED])
    members = {
        group: [run.clients[i] for i in np.flatnonzero(groups == group)] for group in largest
    }
    return [
        {
            "number": group,
            "size": len(names),
            "examples": examples[group],
            "members": listing(names, 20),
            "fed_by": ""
            if weights is None
            else _shares(run, weights[[models[group]]].toarray()[0]),
        }
        for group, names in members.items()
    ]


def _shares(run: StoredRun, weights: np.ndarray) -> str:
    """The clients whose data trained a model, by their share of its loss."""
    order = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
    words = [
        f"{run.clients[i]} {f'{weights[i]:.0%}' if weights[i] >= 0.005 else '<1%'}"
        for i in order[:5]
    ]
    rest = f" and {len(order) - 5:,} more with {weights[order[5:]].sum():.0%}" * (len(order) > 5)
    return ", ".join(words) + rest


def _method_row(scores: Scores, name: str, gains: Gains | None) -> dict[str, Any]:
    row = {
        "name": name,
        "models": scores.run.methods[name]["models"],
        "mean": scores.mean(name, scores.lead),
        "lowest": scores.worst(name, scores.lead),
        "gain": None,
    }
    if gains is not None:
        share, worst = (gains.gain > 0).sum() / np.isfinite(gains.gain).sum(), np.nanmin(gains.gain)
        row |= {"gain": gains.mean, "margin": gains.margin, "share": share, "worst": worst}
    return row


def _metric_tables(scores: Scores, method: str) -> dict[str, Any]:
    """Every metric with its interval: each method's mean, and each client's value."""
    metrics = [m for m in scores.metrics.values() if np.isfinite(scores.mean(method, m))]

    def cell(metric: Metric, value: float | None, ends: list[float] | None) -> tuple[str, str]:
        return metric.text(value), " to ".join(map(metric.text, ends or ()))

    def means(name: str) -> list[tuple[str, str]]:
        found = [(metric, scores.summary(name, metric)) for metric in metrics]
        return [cell(metric, each["mean"], each["interval"]) for metric, each in found]

    own = [(metric, scores.summary(method, metric)) for metric in metrics]
    return {
        "headings": [metric.heading for metric in metrics],
        "methods": [(name, means(name)) for name in scores.run.methods],
        "clients": [
            (name, [cell(m, each["per_client"][i], each["intervals"][i]) for m, each in own])
            for i, name in enumerate(scores.run.clients[:MAX_METRIC_ROWS])
        ],
        "of": len(scores.run.clients),
    }


def _client_rows(
    scores: Scores, method: str, compared: list[str], gains: Gains | None
) -> dict[str, Any]:
    """Worst first. `bar` places an interval, in percent of a cell whose middle is 0."""
    run, lead, groups = scores.run, scores.lead, scores.run.groups(method)
    reach = max(np.nanmax(np.abs(gains[:3])), 1e-9) if gains else 1
    values = [scores.summary(name, lead)["per_client"] for name in compared]
    rows = []
    for i in np.argsort(gains.gain if gains else scores.merits(method, lead), kind="stable"):
        row = {
            "name": run.clients[i],
            "group": groups[i],
            "train": run.label_counts[i].sum(),
            "test": run.record["test_sizes"][i],
            "scores": [each[i] for each in values],
            "gain": None,
        }
        if gains and np.isfinite(gains.gain[i]):
            gain, low, high = (part[i] for part in gains[:3])
            ends = (np.fmax(low, -reach), gain, np.fmin(high, reach))
            bar = [round(50 + 48 * value / reach, 1) for value in ends]
            tone = "gain" if low > 0 else "loss" if high < 0 else "neutral"
            row |= {"gain": gain, "low": low, "high": high, "bar": bar, "tone": tone}
        rows.append(row)
    shown = len(rows) if len(rows) <= MAX_ROWS_OPEN else 10
    return {
        "shown": rows[:shown],
        "folded": rows[shown:],
        "with_gain": gains is not None,
        "methods": compared,
    }


def _curves(run: StoredRun, score: str) -> list[tuple[str, bytes]]:
    drawn = []
    label = f"{run.config.data.evaluate} {score.removeprefix('test_')}"
    labels = {"loss": "training loss", score: label}
    for unit in ("step", "round"):
        methods = {
            m: found for m, found in run.methods.items() if ("rounds" in found) == (unit == "round")
        }
        for name, label in labels.items():
            lines = {method: found["curves"][name] for method, found in methods.items()}
            if any(lines.values()) and (name == "loss" or run.config.train.evaluations > 1):
                drawn.append(
                    (label, figures.curves(lines, unit, label, percent=name == "accuracy"))
                )
    return drawn


def _phases(run: StoredRun) -> list[tuple[str, float]]:
    seconds = run.results["seconds"]
    phases = [("Loading", seconds["load"]), ("Planning", seconds["plan"])]
    if run.trained:
        own = {
            m: found["seconds"]["train"] - found["seconds"]["communication"]
            for m, found in run.methods.items()
        }
        phases += [(f"Training {method}", value) for method, value in own.items()]
        if (base := seconds["train"] - seconds["communication"] - sum(own.values())) > 1e-6:
            phases.append(("Training the model that others start from", base))
        phases += [("Scheduling, summing over ranks, and waiting", seconds["communication"])]
        phases += [("Scoring", seconds["evaluate"]), ("Saving models", seconds["store"])]
    return phases
