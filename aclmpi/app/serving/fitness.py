"""Whether the model that a new client gets is any good for it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aclmpi.planning.linear.intercept import with_best_intercept
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.metrics import Z_95, Metric, TestSet, summary
from aclmpi.tasks.scores import Scores
from aclmpi.tasks.task import Task

# How much worse a score may be than that of the group's worst client: by this much where higher
# is better, and by this factor where the score is an error.
MAX_SHORTFALL = 0.15
MAX_ERROR_RATIO = 2.0
# How much higher the mean loss may be than that of a model which ignores the inputs.
MAX_HARM = 0.05


@dataclass(frozen=True)
class Fit:
    """A model's score on a new client by the task's first metric, and a warning if it is poor."""

    score: float | None
    warning: str | None


def assess_fit(
    run: StoredRun, method: str, number: int, *, outputs: Tensor, targets: Tensor
) -> Fit:
    """Score a model's `outputs` for a new client's examples.

    The model does not fit if it is clearly worse than for any of its own clients, or clearly
    worse than ignoring the inputs.
    """
    scores = Scores(run)
    task, metric = scores.task, scores.first
    records = task.records(outputs, targets).numpy()
    own = summary(metric, records, TestSet(np.array([len(records)])))
    (score,) = own["per_client"]
    (interval,) = own["intervals"]

    is_member = np.array(run.methods[method]["groups"]) == number
    member_merits = scores.merits(method, metric)[is_member]
    worst = metric.sign * float(np.fmin.reduce(member_merits))

    if not _falls_behind(metric, interval, worst) and not _misleads(task, outputs, targets):
        return Fit(score, None)
    warning = (
        f"Warning: under {method}, no group fits this client. The nearest group's model has "
        f"{metric.title} {metric.text(score)} on its own examples, against {metric.text(worst)} "
        "for the worst of that group. Check its labels and units, or train again with it."
    )
    return Fit(score, warning)


def _falls_behind(metric: Metric, interval: list[float] | None, worst: float) -> bool:
    """Return whether even the better end of a score's interval is far worse than `worst`."""
    if not interval:
        return False
    low, high = interval
    if metric.higher_is_better:
        return high < worst - MAX_SHORTFALL
    return low > worst * MAX_ERROR_RATIO


def _misleads(task: Task, outputs: Tensor, targets: Tensor) -> bool:
    """Return whether the outputs lose to a constant, when both get their best intercept."""
    if len(outputs) <= 1:
        return False
    with_inputs = with_best_intercept(outputs, targets, task)
    without_inputs = with_best_intercept(torch.zeros_like(outputs), targets, task)
    harm = task.losses(with_inputs, targets) - task.losses(without_inputs, targets)
    noise = Z_95 * harm.std() / math.sqrt(len(harm))
    return bool(harm.mean() > MAX_HARM + noise)
