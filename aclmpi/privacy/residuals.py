"""What a trained model's errors tell, from one noisy sum each: intercepts, and a margin."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from aclmpi.privacy.vault import Vault
from aclmpi.tasks.task import Task

# From examples and their clients to the model's outputs, and the coded targets.
Outputs = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

# In deviations of the target: the mean error of a model that knows nothing, and two bounds.
USUAL_ERROR, LARGEST_ERROR = 0.8, 2.5


def intercepts(vault: Vault, name: str, outputs: Outputs, task: Task) -> Tensor:
    """Collective: each client's Newton step, shrunk by how much clients differ beside the noise."""

    def pulls(*examples: Tensor) -> Tensor:
        found, targets = outputs(*examples)
        return torch.func.grad(lambda each: task.losses(each, targets).sum())(found)[:, :1]

    if (
        sums := vault.noisy_sum_by_client(name, pulls, 1, task.private_tuning.largest_slope)
    ) is None:
        return torch.zeros(len(vault.units))
    curvature = task.private_tuning.clipped_curvature * vault.units
    steps = -sums[:, 0] / curvature
    errors = (
        task.private_tuning.largest_slope * vault.ledger[name].noise / curvature
    ) ** 2 + 1 / curvature
    variety = max(np.average(steps**2 - errors, weights=(errors + 0.05) ** -2), 1e-4)
    return torch.from_numpy(steps * variety / (variety + errors))


def mean_error(vault: Vault, name: str, outputs: Outputs, task: Task) -> float:
    """Collective: of a number. Doubt makes it larger, so that intervals err on the wide side."""

    def sizes(*examples: Tensor) -> Tensor:
        errors = task.error_sizes(*outputs(*examples))
        return errors.clamp(max=LARGEST_ERROR)[:, None] - LARGEST_ERROR / 2

    if (found := vault.noisy_mean(name, sizes, 1, LARGEST_ERROR / 2)) is None:
        return USUAL_ERROR
    mean, noise = float(found[0][0]) + LARGEST_ERROR / 2, found[1]
    trust = 0.2**2 / (0.2**2 + noise**2)
    return max(USUAL_ERROR + trust * (mean - USUAL_ERROR), 0.01) + noise * trust**0.5 / 2


def like(mean: float, task: Task) -> np.ndarray:
    """The histogram of a thousand normal errors of this mean size."""
    return task.normal_histogram(mean)
