"""The table with which a command ends."""

import numpy as np

from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.scores import Scores

MAX_LISTED_GROUPS = 12


def closing_table(run: StoredRun) -> tuple[list[str], list[list[str]]]:
    scores, rows = Scores(run), []
    for name, method in run.methods.items():
        row = {"method": name, "models": str(method["models"])}
        row |= _scores(scores, name) if run.trained else {}
        rows.append(row | {"groups": _groups(run.groups(name).tolist(), run.clients)})
    return list(rows[0]), [list(row.values()) for row in rows]


def _scores(scores: Scores, method: str) -> dict[str, str]:
    """`worst` and `beat local` are by the metric before them."""
    lead = scores.lead
    cells = {lead.title: lead.text(scores.mean(method, lead))}
    cells["worst"] = lead.text(scores.worst(method, lead))
    if "local" in scores.run.methods:
        ours, alone = (scores.merits(name, lead) for name in (method, "local"))
        cells["beat local"] = f"{(ours > alone).sum()}/{np.isfinite(ours).sum()}" * (
            method != "local"
        )
    beside = [scores.metrics[name] for name in scores.task.beside.get(lead.name, ())]
    return cells | {metric.title: metric.text(scores.mean(method, metric)) for metric in beside}


def _groups(groups: list[int], names: list[str]) -> str:
    count = max(groups) + 1
    if count == 1:
        return "all together"
    if count == len(names):
        return "each its own"
    members: list[list[str]] = [[] for _ in range(count)]
    for name, group in zip(names, groups, strict=True):
        members[group].append(name)
    listed = " ".join("{" + ", ".join(_runs(group)) + "}" for group in members)
    if len(listed) <= 200:
        return listed
    sizes = sorted(map(len, members), reverse=True)
    more = ", ..." if count > MAX_LISTED_GROUPS else ""
    return f"of {', '.join(map(str, sizes[:MAX_LISTED_GROUPS]))}{more} clients"


def _runs(names: list[str]) -> list[str]:
    """Consecutive numbers as ranges: 0, 1, 2, 5 is 0-2, 5."""
    runs: list[list[str]] = []
    for name in names:
        if runs and runs[-1][-1].isdecimal() and name == str(int(runs[-1][-1]) + 1):
            runs[-1].append(name)
        else:
            runs.append([name])
    return [run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
