"""A new client's own weights, in a blend whose other weights stay as they are."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.models.state import State
from aclmpi.models.table import Blend, narrowed
from aclmpi.planning.linear.fitter import fit_parameters
from aclmpi.planning.linear.intercept import with_best_intercept
from aclmpi.tasks.task import Task


def blank(state: State) -> Blend:
    """The blend of a group's file, for one client of which nothing is known."""
    blend = Blend.of(narrowed(state, np.zeros(1, np.int64), 0))
    for values in blend.own().values():
        nn.init.zeros_(values)
    return blend


shifted = with_best_intercept


def fitted(state: State, x: Tensor, y: Tensor, task: Task) -> Blend:
    """Each part finds its likeliest own weights, under the prior that the run found for them."""
    blend = blank(state)
    prior_precision = dict(zip(blend.own().values(), blend.prior_precision.tolist(), strict=True))
    x, clients = blend.bounded(x), torch.zeros(len(x), dtype=torch.long)

    def losses(part: nn.Module) -> Tensor:
        return task.losses(part(x, clients), y)

    for part in blend.parts:
        fit_parameters(
            partial(losses, part),
            {p: prior_precision[p] for p in part.parameters() if p in prior_precision},
        )
    return blend
