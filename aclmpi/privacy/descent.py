"""Descent for a linear model, from few noisy gradients and with no rate to tune."""

import math

import numpy as np
import torch
from torch import Tensor

# The length that a good model's weights usually have, on standardised inputs.
WEIGHTS = {"classification": 3.0, "regression": 0.7, "survival": 1.0}
# The clipping bound over the length of an example: where noise rules, and where it hardly matters.
BOUNDS = {"classification": (0.5, 1.4), "regression": (0.8, 2.0), "survival": (0.7, 1.5)}
# A rate at which a linear model has time to converge.
AMPLE_RATE = 1.0
MOMENTUM = 0.7
# In lengths of the weights: how far the noise of all steps may carry them, and the first step.
NOISE_REACH, FIRST_STEP = 0.7, 1.0


def highest_rate(task: str, noise: np.ndarray, numbers: int) -> np.ndarray:
    """`noise` is each model's in one number of one gradient; `numbers` those of all its steps."""
    return NOISE_REACH * WEIGHTS[task] / (noise * math.sqrt(numbers))


def clipping_bound(task: str, length: float, noise: np.ndarray, numbers: int) -> float:
    """Clipping biases a fit against rare outcomes, so it is as loose as the noise allows.
    `noise` is in bounds."""
    allowed = np.median(highest_rate(task, noise * length, numbers)) / AMPLE_RATE
    return length * float(np.clip(allowed, *BOUNDS[task]))


class LinearDescent:
    """Each model's rate is the lower of two: AdaGrad's for its whole gradient, which suits the
    curvature, and that at which its noise stays within reach. The latter is the only shrinkage."""

    def __init__(self, parameters: Tensor, noise: np.ndarray, steps: int, task: str) -> None:
        self.parameters, self.length, self.steps = parameters, WEIGHTS[task], steps
        highest = highest_rate(task, noise, parameters.shape[1] * steps)
        self.highest = torch.from_numpy(highest[:, None]).to(parameters)
        self.state = {
            "momentum": [torch.zeros_like(parameters)],
            "squares": [torch.zeros_like(self.highest)],
        }

    def step(self, gradients: list[Tensor], lr: float, taken: int) -> None:
        (gradient,), (momentum,), (squares,) = gradients, *self.state.values()
        squares += gradient.square().sum(1, keepdim=True)
        rate = torch.minimum(self.highest, FIRST_STEP * self.length / squares.sqrt())
        rate = rate * min(1, 3 - 3 * taken / self.steps)
        self.parameters -= rate * momentum.lerp_(gradient, 1 - MOMENTUM)
