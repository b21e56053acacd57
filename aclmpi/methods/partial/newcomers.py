"""A new client's own weights, in a blend whose other weights stay as they are."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.models.state import State
from aclmpi.models.table import Blend, narrowed
from aclmpi.tasks.task import Task

MAX_ITERATIONS = 40


def blank(state: State) -> Blend:
    """The blend of a group's file, for one client of which nothing is known."""
    blend = Blend.of(narrowed(state, np.zeros(1, np.int64), 0))
    for values in blend.own().values():
        nn.init.zeros_(values)
    return blend


def shifted(outputs: Tensor, y: Tensor, task: Task) -> Tensor:
    """With the best constant added."""
    shift = nn.Parameter(torch.zeros(outputs.shape[1]))
    _descend(lambda: task.losses(outputs + shift, y), {shift: 0.1})
    return outputs + shift.detach()


def fitted(state: State, x: Tensor, y: Tensor, task: Task) -> Blend:
    """Each part finds its likeliest own weights, under the prior that the run found for them."""
    blend = blank(state)
    firmness = dict(zip(blend.own().values(), blend.firmness.tolist(), strict=True))
    x, clients = blend.bounded(x), torch.zeros(len(x), dtype=torch.long)

    def losses(part: nn.Module) -> Tensor:
        return task.losses(part(x, clients), y)

    for part in blend.parts:
        _descend(
            partial(losses, part), {p: firmness[p] for p in part.parameters() if p in firmness}
        )
    return blend


def _descend(losses: Callable[[], Tensor], priors: dict[nn.Parameter, float]) -> None:
    """Set the parameters to their likeliest values, given each one's prior precision."""
    from scipy.optimize import minimize

    own = list(priors)
    sizes = [values.numel() for values in own]
    precisions = np.repeat(list(priors.values()), sizes)
    units = (1 + precisions) ** -0.5

    def place(point: np.ndarray) -> None:
        for values, new in zip(own, torch.from_numpy(point * units).split(sizes), strict=True):
            values.data.copy_(new.view_as(values))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        place(point)
        loss, weights = losses().double().sum(), point * units
        slope = torch.cat([g.flatten() for g in torch.autograd.grad(loss, own)]).numpy()
        return loss.item() + precisions @ weights**2 / 2, (slope + precisions * weights) * units

    options = {"maxiter": MAX_ITERATIONS}
    place(minimize(objective, np.zeros(sum(sizes)), jac=True, method="L-BFGS-B", options=options).x)
