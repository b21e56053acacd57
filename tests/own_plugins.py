"""Plug-ins as researchers would write them."""

import numpy as np
import torch


class MeanOfFirstClass:
    def summary(self, x, y):
        return x[y == 0].mean(0)

    def distance(self, a, b):
        return np.linalg.norm(a - b) / 4


def Near_The_First(sizes, divergence):
    groups = (divergence[0] > divergence[0].mean()).astype(int)
    return groups, np.array([sizes * (groups == group) for group in (0, 1)])


def doubled(outputs, targets):
    return 2 * torch.nn.functional.cross_entropy(outputs, targets, reduction="none")
