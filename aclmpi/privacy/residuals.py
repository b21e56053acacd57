"""What a trained model's errors tell, from one noisy sum each: intercepts, and a margin."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from aclmpi.privacy.vault import Side, Vault
from aclmpi.tasks.task import Task

# From examples' inputs, targets and clients to the model's outputs, and the coded targets.
Outputs = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

# In deviations of the target: the mean error of a model that knows nothing, the doubt about a
# real model's, and the size to which an error is clipped.
USUAL_ERROR = 0.8
ERROR_DOUBT = 0.2
LARGEST_ERROR = 2.5
# The variance of the clients' intercepts by which they are weighted, before it is estimated.
GUESSED_VARIETY = 0.05


def intercepts(vault: Vault, name: str, outputs: Outputs, task: Task) -> Tensor:
    """Return each client's intercept. Every rank must call it.

    It is one Newton step, shrunk by how little the clients differ beside the noise.
    """
    tuning = task.private_tuning

    def slopes(x: Tensor, y: Tensor, clients: Tensor) -> Tensor:
        predicted, targets = outputs(x, y, clients)
        gradient = torch.func.grad(lambda each: task.losses(each, targets).sum())(predicted)
        return gradient[:, :1]

    sums = vault.noisy_sums_of_clients(name, slopes, 1, tuning.largest_slope, side=Side.TRAINING)
    if sums is None:
        return torch.zeros(len(vault.units))
    curvatures = tuning.clipped_curvature * vault.units
    steps = -sums.values[:, 0] / curvatures
    noise = sums.noise / curvatures
    errors = noise**2 + 1 / curvatures
    variety = max(np.average(steps**2 - errors, weights=(errors + GUESSED_VARIETY) ** -2), 1e-4)
    return torch.from_numpy(steps * variety / (variety + errors))


def mean_error(vault: Vault, name: str, outputs: Outputs, task: Task) -> float:
    """Return the mean size of a model's errors. Every rank must call it.

    Doubt makes it larger, so that intervals err on the wide side.
    """
    middle = LARGEST_ERROR / 2

    def centred_sizes(x: Tensor, y: Tensor, clients: Tensor) -> Tensor:
        sizes = task.error_sizes(*outputs(x, y, clients))
        return sizes.clamp(max=LARGEST_ERROR)[:, None] - middle

    released = vault.noisy_mean(name, centred_sizes, 1, middle)
    if released is None:
        return USUAL_ERROR
    mean = float(released.values[0]) + middle
    trust = ERROR_DOUBT**2 / (ERROR_DOUBT**2 + released.noise**2)
    shrunk = max(USUAL_ERROR + trust * (mean - USUAL_ERROR), 0.01)
    return shrunk + released.noise * trust**0.5 / 2
