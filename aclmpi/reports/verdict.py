"""The sentences at the top of a report. They claim no more than the intervals bear out."""

import math

import numpy as np

from aclmpi.methods.registry import method_of
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.gains import Gains
from aclmpi.tasks.scores import Scores

REFERENCES = {"local": "training alone", "centralized": "one model for all"}


def verdict(run: StoredRun, method: str) -> list[str]:
    """The headline, and the lines below it."""
    if not run.trained:
        return [_headline(run, method, {}), *_sharing(run, method)]
    scores = Scores(run)
    gains = {name: scores.gains(method, name) for name in REFERENCES if name in run.methods}
    gains.pop(method, None)
    models, in_part = run.methods[method]["models"], run.pools_in_part(method)
    unlike = {n: g for n, g in gains.items() if in_part or run.methods[n]["models"] != models}
    lines = [_headline(run, method, unlike), *_sharing(run, method), *_level(scores, method)]
    for name, found in gains.items():
        if (name == "local" or name in unlike) and math.isfinite(found.mean):
            lines.append(_comparison(scores, name, found))
    if "local" in gains and math.isfinite(gains["local"].mean):
        lines += _clients(scores, gains["local"])
    if "local" not in run.methods:
        lines.append("Add local to the methods to see what each client gains.")
    if run.config.data.subject and not scores.complete:
        lines.append("The intervals take a subject's rows as independent, so they are too narrow.")
    return lines


def _headline(run: StoredRun, method: str, gains: dict[str, Gains]) -> str:
    """Advice is given only where the scores bear it out, or in a plan, which has none."""
    clients, count = len(run.clients), run.groups(method).max() + 1
    if count == 1:
        who, what = (
            f"all {clients:,} clients",
            "train together" if run.config.models else "train one model together",
        )
    elif count == clients:
        who, what = f"the {clients:,} clients", "each have a model of their own"
    else:
        who, what = f"the {clients:,} clients", f"train in {count:,} groups"
    if not method_of(method).recommends:
        return f"With {method}, {who} {what}."
    if doubt := _doubt(gains):
        return f"With {method}, {who} {what}, but {doubt}."
    return f"{who.capitalize()} should {what}."


def _doubt(gains: dict[str, Gains]) -> str:
    for name, found in gains.items():
        if found.mean < -found.margin:
            return f"{REFERENCES[name]} did better"
    unclear = [REFERENCES[name] for name, found in gains.items() if not found.mean > found.margin]
    return f"that is not clearly better than {' or '.join(unclear)}" if unclear else ""


def _sharing(run: StoredRun, method: str) -> list[str]:
    if "partners" in run.plans[method]:
        return ["Each client keeps its architecture, which is trained on its whole group's data."]
    if not run.pools_in_part(method):
        return []
    whose = "each group and each client" if run.methods[method]["models"] > 1 else "each client"
    return [f"All clients' data trains most of the weights, and {whose} has a few of its own."]


def _level(scores: Scores, method: str) -> list[str]:
    run, lead = scores.run, scores.lead
    if math.isnan(mean := scores.mean(method, lead)):
        return [f"No client has enough test examples to give a {lead.title}."]
    beside = [scores.metrics[name] for name in scores.task.beside.get(lead.name, ())]
    more = ", ".join(f"{m.title} {m.text(scores.mean(method, m))}" for m in beside)
    lines = [f"With {method}, mean {lead.title} is {lead.text(mean)}{f' ({more})' * bool(more)}."]
    counts = run.label_counts[scores.tests.sizes > 0]
    return lines + scores.task.caveats(run.methods[method], counts)


def _comparison(scores: Scores, other: str, gains: Gains) -> str:
    lead, remark = scores.lead, ", which is within noise"
    if abs(gains.mean) > gains.margin:
        remark = "" if gains.mean > 0 else f", so {other} is the better choice here"
    side = "above" if gains.mean * lead.sign >= 0 else "below"
    subject = "That" if lead is scores.first else f"The {lead.title}"
    size = f"{lead.amount(abs(gains.mean))} ± {lead.amount(gains.margin)}{lead.unit}"
    return f"{subject} is {size} {side} {REFERENCES[other]}{remark}."


def _clients(scores: Scores, gains: Gains) -> list[str]:
    worst, scored = int(np.nanargmin(gains.gain)), np.isfinite(gains.gain).sum()
    gain, low, high = (scores.lead.amount(part[worst], "+") for part in gains[:3])
    return [
        f"{(gains.gain > 0).sum():,} of {scored:,} clients gain over training alone, "
        f"{(gains.low > 0).sum():,} of them beyond noise; "
        f"{(gains.high < 0).sum():,} lose beyond noise.",
        f"The worst case is client {scores.run.clients[worst]}, "
        f"at {gain}{scores.lead.unit} ({low} to {high}).",
    ]
