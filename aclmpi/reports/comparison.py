"""Several runs side by side. Runs that differ only in their seed count as one setting."""

import statistics
from typing import Any

from aclmpi.config import differences
from aclmpi.errors import InputError, listing
from aclmpi.storage.folder import FREE_ON_RESUME
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.scores import mean_and_spread


def _changes(one: StoredRun, other: StoredRun) -> list[str]:
    changes = differences(one.config.plain(), other.config.plain())
    # Another path is another setting, unless the data is a public set or the very same.
    dealt = one.config.data.source not in ("arrays", "table", "images")
    same_data = dealt or one.record["digests"] == other.record["digests"]
    ignored = {"seed", *FREE_ON_RESUME} - (set() if same_data else {"data.path"})
    return [change for change in changes if change.split()[0] not in ignored]


def comparison(runs: list[StoredRun]) -> dict[str, Any]:
    if plans := [str(run.path) for run in runs if not run.trained]:
        raise InputError(f"A plan has no accuracies to compare. Leave out {listing(plans)}.")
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
        "methods": methods,
        "settings": [
            {
                "name": listing([str(run.path) for run in setting], 2),
                "changes": _changes(settings[0][0], setting[0]),
                "cells": [_cell(setting, method) for method in methods],
                "best": max(
                    setting[0].methods, key=lambda m: statistics.mean(_accuracies(setting, m))
                ),
                "runs": [
                    {
                        "name": str(run.path),
                        "seed": run.config.seed,
                        "cells": [_cell([run], m) for m in methods],
                    }
                    for run in setting
                ],
            }
            for setting in settings
        ],
    }


def _accuracies(runs: list[StoredRun], method: str) -> list[float]:
    return [run.methods[method]["accuracy"] for run in runs if method in run.methods]


def _cell(runs: list[StoredRun], method: str) -> str:
    return mean_and_spread(values) if (values := _accuracies(runs, method)) else "-"
