"""The smallest linear model: one constant for each output, added to another model's outputs."""

import torch
from torch import Tensor, nn

from aclmpi.planning.linear.fitter import fit_parameters
from aclmpi.tasks.task import Task

# Just enough to keep the intercept finite for a client that lacks a class, or has no events.
PRIOR_PRECISION = 0.1


def with_best_intercept(outputs: Tensor, targets: Tensor, task: Task) -> Tensor:
    """Return `outputs` (examples, width) plus the constant that gives them the lowest loss."""
    intercept = nn.Parameter(torch.zeros(outputs.shape[1]))
    fit_parameters(lambda: task.losses(outputs + intercept, targets), {intercept: PRIOR_PRECISION})
    return outputs + intercept.detach()
