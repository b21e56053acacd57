"""What the report of one run says."""

from typing import Any

import numpy as np
import yaml

from aclmpi.errors import listing
from aclmpi.methods.registry import METHODS, answering
from aclmpi.reports import figures
from aclmpi.reports.partners import partners
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.scores import Gains, mean_gain, paired_gains

MAX_GROUPS_LISTED = 30
MAX_ROWS_OPEN = 40
REFERENCES = {"local": "training alone", "centralized": "one model for all"}


def single(run: StoredRun) -> dict[str, Any]:
    method = answering(run)
    groups = np.array(run.methods[method]["groups"])
    page: dict[str, Any] = {
        "title": run.path.resolve().name,
        "method": method,
        "answer": [_headline(run, method, groups)],
        "notes": [
            *run.results["notes"],
            *(f"{m}: {n}" for m, p in run.plans.items() for n in p["notes"]),
        ],
        "groups": _group_rows(run, method, groups),
        "group_count": groups.max() + 1,
        "warm": run.plans[method]["warm"],
        "partners": partners(run, method, groups),
        "phases": _phases(run),
        "environment": run.results["environment"],
        "config": yaml.safe_dump(run.config.plain(), sort_keys=False, allow_unicode=True),
        "trained": run.trained,
    }
    if run.trained:
        hits, sizes = run.arrays("scores.npz"), np.array(run.record["test_sizes"])
        gains = {
            m: paired_gains(hits[m], hits["local"], sizes)
            for m in hits
            if "local" in hits and m != "local"
        }
        page["answer"] += _what_it_gains(run, method, hits, gains.get(method))
        if run.config.data.subject:
            page["answer"].append(
                "The intervals take a subject's rows as independent, so they are too narrow."
            )
        page["methods"] = [_method_row(run, name, hits, gains.get(name)) for name in run.methods]
        page["clients"] = _client_rows(run, method, gains.get(method))
        page["gain_figure"] = (
            figures.gains(gains[method]) if method in gains and len(sizes) > MAX_ROWS_OPEN else None
        )
        page["curves"] = _curves(run)
    return page


def _headline(run: StoredRun, method: str, groups: np.ndarray) -> str:
    """Advice is given only where the scores bear it out, or in a plan, which has none."""
    clients, count = len(groups), groups.max() + 1
    if count == 1:
        who, what = f"all {clients:,} clients", "train one model together"
    elif count == clients:
        who, what = f"the {clients:,} clients", "each have a model of their own"
    else:
        who, what = f"the {clients:,} clients", f"train in {count:,} groups"
    if not METHODS[method].recommends:
        return f"With {method}, {who} {what}."
    if doubt := _doubt(run, method) if run.trained else "":
        return f"With {method}, {who} {what}, but {doubt}."
    return f"{who.capitalize()} should {what}."


def _doubt(run: StoredRun, method: str) -> str:
    """Why the scores do not support the plan, against the references that it differs from."""
    hits, sizes = run.arrays("scores.npz"), np.array(run.record["test_sizes"])
    models = run.methods[method]["models"]
    others = [name for name in REFERENCES if name in hits and run.methods[name]["models"] != models]
    gains = {name: mean_gain(hits[method], hits[name], sizes) for name in others}
    for name, (gain, margin) in gains.items():
        if gain < -margin:
            return f"{REFERENCES[name]} did better"
    unclear = [REFERENCES[name] for name, (gain, margin) in gains.items() if gain <= margin]
    return f"that is not clearly better than {' or '.join(unclear)}" if unclear else ""


def _what_it_gains(
    run: StoredRun, method: str, hits: dict[str, np.ndarray], gains: Gains | None
) -> list[str]:
    sizes = np.array(run.record["test_sizes"])
    lines = [f"With {method}, mean accuracy is {run.methods[method]['accuracy']:.1%}."]
    counts = run.label_counts[sizes > 0]
    if run.methods[method]["accuracy"] < (blind := (counts.max(1) / counts.sum(1)).mean()) + 0.01:
        lines.append(
            f"Always answering a client's most frequent class would score about {blind:.1%}, so "
            "that figure does not show that the model finds the rarer classes."
        )
    for other, words in REFERENCES.items():
        if (
            other in hits
            and other != method
            and (other == "local" or run.methods[method]["models"] > 1)
        ):
            gain, margin = mean_gain(hits[method], hits[other], sizes)
            verdict = ", which is within noise"
            if abs(gain) > margin:
                verdict = "" if gain > 0 else f", so {other} is the better choice here"
            side = "above" if gain >= 0 else "below"
            lines.append(
                f"That is {100 * abs(gain):.1f} ± {100 * margin:.1f} points "
                f"{side} {words}{verdict}."
            )
    if gains is None:
        return lines + ["Add local to the methods to see what each client gains."] * (
            "local" not in hits
        )
    worst, scored = int(np.nanargmin(gains.gain)), np.isfinite(gains.gain).sum()
    lines.append(
        f"{(gains.gain > 0).sum():,} of {scored:,} clients gain over training alone, "
        f"{(gains.low > 0).sum():,} of them beyond noise; "
        f"{(gains.high < 0).sum():,} lose beyond noise."
    )
    low, gain, high = (100 * part[worst] for part in (gains.low, gains.gain, gains.high))
    return [
        *lines,
        f"The worst case is client {run.clients[worst]}, "
        f"at {gain:+.1f} points ({low:+.1f} to {high:+.1f}).",
    ]


def _group_rows(run: StoredRun, method: str, groups: np.ndarray) -> list[dict[str, Any]]:
    # A round-based method's plan does not hold what its models were averaged from.
    weights = None if METHODS[method].rounds else run.model_weights(method, len(groups))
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
            "fed_by": _shares(run, weights[[group]].toarray()[0]) if weights is not None else "",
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


def _method_row(
    run: StoredRun, name: str, hits: dict[str, np.ndarray], gains: Gains | None
) -> dict[str, Any]:
    method = run.methods[name]
    row = {
        "name": name,
        **method,
        "lowest": np.nanmin(np.array(method["per_client"], float)),
        "gain": None,
    }
    if gains is not None:
        gain, margin = mean_gain(hits[name], hits["local"], np.array(run.record["test_sizes"]))
        share = (gains.gain > 0).sum() / np.isfinite(gains.gain).sum()
        row |= {"gain": gain, "margin": margin, "share": share, "worst": np.nanmin(gains.gain)}
    return row


def _client_rows(run: StoredRun, method: str, gains: Gains | None) -> dict[str, Any]:
    """Worst first. `bar` places an interval, in percent of a cell whose middle is 0."""
    scores = np.array(run.methods[method]["per_client"], float)
    reach = max(np.nanmax(np.abs(gains)), 1e-9) if gains else 1
    compared = [name for name in run.methods if name in ("local", "centralized", method)]
    rows = []
    for i in np.argsort(gains.gain if gains else scores, kind="stable"):
        row = {
            "name": run.clients[i],
            "group": run.methods[method]["groups"][i],
            "train": run.label_counts[i].sum(),
            "test": run.record["test_sizes"][i],
            "scores": [run.methods[name]["per_client"][i] for name in compared],
            "gain": None,
        }
        if gains and row["test"]:
            gain, low, high = (part[i] for part in gains)
            bar = [round(50 + 48 * value / reach, 1) for value in (low, gain, high)]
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


def _curves(run: StoredRun) -> list[tuple[str, bytes]]:
    drawn = []
    labels = {"loss": "training loss", "accuracy": f"{run.config.data.evaluate} accuracy"}
    for unit in ("step", "round"):
        methods = {
            m: found for m, found in run.methods.items() if ("rounds" in found) == (unit == "round")
        }
        for name, label in labels.items():
            lines = {method: found["curves"][name] for method, found in methods.items()}
            if lines and (name == "loss" or run.config.train.evaluations > 1):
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
