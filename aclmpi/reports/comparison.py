"""Several runs side by side. Runs that differ only in their seed count as one setting."""

import statistics
from typing import Any

from aclmpi.config import differences
from aclmpi.errors import InputError, listing
from aclmpi.storage.folder import FREE_ON_RESUME
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.scores import Scores


def _changes(one: StoredRun, other: StoredRun) -> list[str]:
    changes = differences(one.config.as_dict(), other.config.as_dict())
    # Another path is another setting, unless the data is a public set or the very same.
    dealt = one.config.data.source not in ("arrays", "table", "images")
    same_data = dealt or one.record["digests"] == other.record["digests"]
    ignored = {"seed", *FREE_ON_RESUME} - (set() if same_data else {"data.path"})
    return [change for change in changes if change.split()[0] not in ignored]


def comparison(runs: list[StoredRun]) -> dict[str, Any]:
    if plans := [str(run.path) for run in runs if not run.trained]:
        raise InputError(f"A plan has no scores to compare. Leave out {listing(plans)}.")
    scores = {run: Scores(run) for run in runs}
    if len(tasks := {each.task.name for each in scores.values()}) > 1:
        raise InputError(
            f"These runs are of different tasks: {listing(sorted(tasks))}. Compare one."
        )
    leads = {each.lead.name for each in scores.values()}
    metric = scores[runs[0]].lead if len(leads) == 1 else scores[runs[0]].first

    def values(runs: list[StoredRun], method: str) -> list[float]:
        return [scores[run].mean(method, metric) for run in runs if method in run.methods]

    def cell(runs: list[StoredRun], method: str) -> str:
        return metric.spread(found) if (found := values(runs, method)) else "-"

    settings: list[list[StoredRun]] = []
    for run in {run.path.resolve(): run for run in runs}.values():
        # The same seed again is a repeat, not a further sample.
        fitting = (
            s
            for s in settings
            if not _changes(s[0], run) and all(r.config.seed != run.config.seed for r in s)
        )
        if setting := next(fitting, None):
            setting.append(run)
        else:
            settings.append([run])
    methods = list(dict.fromkeys(method for run in runs for method in run.methods))
    return {
        "title": f"{len(runs)} runs compared",
        "metric": metric,
        "methods": methods,
        "settings": [
            {
                "name": listing([str(run.path) for run in setting], 2),
                "changes": _changes(settings[0][0], setting[0]),
                "cells": [cell(setting, method) for method in methods],
                "best": max(
                    setting[0].methods,
                    key=lambda m: metric.sign * statistics.mean(values(setting, m)),
                ),
                "runs": [
                    {
                        "name": str(run.path),
                        "seed": run.config.seed,
                        "cells": [cell([run], m) for m in methods],
                    }
                    for run in setting
                ],
            }
            for setting in settings
        ],
    }
