"""Descent for a linear model, from few noisy gradients and with no rate to tune."""

import math

import numpy as np
import torch
from torch import Tensor

from aclmpi.tasks.task import PrivateTuning

# A rate at which a linear model has time to converge.
AMPLE_RATE = 1.0
MOMENTUM = 0.7
# In lengths of the weights: how far the noise of all steps may carry them, and the first step.
NOISE_REACH = 0.7
FIRST_STEP = 1.0


def highest_rate(weight_length: float, noise: np.ndarray, numbers: int) -> np.ndarray:
    """Return each model's rate at which the noise of all its steps just stays within reach.

    `noise` is each model's in one number of one gradient, and `numbers` counts those of all steps.
    """
    return NOISE_REACH * weight_length / (noise * math.sqrt(numbers))


def clipping_bound(
    *, example_length: float, noise: np.ndarray, numbers: int, tuning: PrivateTuning
) -> float:
    """Return the bound on an example's gradient. `noise` is in units of that bound.

    Clipping biases a fit against rare outcomes, so the bound is as loose as the noise allows.
    """
    rates = highest_rate(tuning.weight_length, noise * example_length, numbers)
    allowed = np.median(rates) / AMPLE_RATE
    tightest, loosest = tuning.clipping_range
    return example_length * float(np.clip(allowed, tightest, loosest))


def final_slowdown(step: int, steps: int) -> float:
    """Return a factor on the step size: 1 for two thirds of the steps, then falling to 0."""
    return min(1, 3 - 3 * step / steps)


class LinearDescent:
    """An optimiser for linear models, one in each row of `parameters`, that finds its own rates.

    Each model's rate is the lower of two: AdaGrad's for its whole gradient, which suits the
    curvature, and that at which its `noise` stays within reach. The latter is the only shrinkage.
    """

    def __init__(
        self, parameters: Tensor, *, noise: np.ndarray, steps: int, tuning: PrivateTuning
    ) -> None:
        self._parameters = parameters
        self._weight_length = tuning.weight_length
        self._steps = steps
        highest = highest_rate(tuning.weight_length, noise, parameters.shape[1] * steps)
        self._highest_rates = torch.from_numpy(highest[:, None]).to(parameters)
        self._momentum = torch.zeros_like(parameters)
        self._squares = torch.zeros_like(self._highest_rates)
        self.state = {"momentum": [self._momentum], "squares": [self._squares]}

    def step(
        self,
        gradients: list[Tensor],
        lr: float,
        taken: int,
        *,
        weight_decay: float = 0.0,
        skip: Tensor | None = None,
    ) -> None:
        """Make the update that follows `taken` others. It ignores other optimisers' settings."""
        (gradient,) = gradients
        self._squares += gradient.square().sum(1, keepdim=True)
        adagrad_rates = FIRST_STEP * self._weight_length / self._squares.sqrt()
        rates = torch.minimum(self._highest_rates, adagrad_rates)
        rates = rates * final_slowdown(taken, self._steps)
        self._momentum.lerp_(gradient, 1 - MOMENTUM)
        self._parameters -= rates * self._momentum
