"""Whether the model that a new client gets is any good for it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aclmpi.app.serving.models import Models
from aclmpi.methods.partial.newcomers import shifted
from aclmpi.tasks.metrics import Z_95, TestSet, summary
from aclmpi.tasks.scores import Scores

# How far a score may fall short of the group's worst: in a share, and as a factor on an error.
SHORTFALL, EXCESS = 0.15, 2.0


class Fit(NamedTuple):
    score: float | None  # by the task's first metric
    warning: str


def assess_fit(models: Models, method: str, number: int, outputs: Tensor, targets: Tensor) -> Fit:
    """It does not fit if it is clearly worse than ignoring the inputs, or than for any member."""
    task, scores = models.task, Scores(models.run)
    metric, records = scores.first, task.records(outputs, targets).numpy()
    own = summary(metric, records, TestSet(np.array([len(records)])))
    score, interval = own["per_client"][0], own["intervals"][0]
    members = np.array(models.run.methods[method]["groups"]) == number
    worst = metric.sign * float(np.fmin.reduce(scores.merits(method, metric)[members]))
    behind = bool(interval) and (
        interval[1] < worst - SHORTFALL if metric.higher_is_better else interval[0] > worst * EXCESS
    )
    blind, seeing = (shifted(each, targets, task) for each in (torch.zeros_like(outputs), outputs))
    harm = task.losses(seeing, targets) - task.losses(blind, targets)
    misleads = len(harm) > 1 and harm.mean() > 0.05 + Z_95 * harm.std() / math.sqrt(len(harm))
    if not (behind or misleads):
        return Fit(score, "")
    return Fit(
        score,
        f"Warning: under {method}, no group fits this client. The nearest group's model has "
        f"{metric.title} {metric.text(score)} on its own examples, against {metric.text(worst)} "
        "for the worst of that group. Check its labels and units, or train again with it.",
    )
