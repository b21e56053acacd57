"""The networks that this sample's runs name."""

import numpy as np
import torch
from torch import nn


def frozen(shape, classes):
    """Return a network whose frozen body is another one each time that it is built."""
    body = nn.Sequential(nn.Linear(shape[0], 8), nn.BatchNorm1d(8)).requires_grad_(False)
    unseeded = np.random.default_rng()
    body[0].weight.copy_(torch.from_numpy(unseeded.normal(size=(8, shape[0]))))
    body[1].running_mean.copy_(torch.from_numpy(unseeded.normal(size=8)))
    return nn.Sequential(body, nn.Tanh(), nn.Linear(8, classes))
