"""The network that this sample's run names."""

from torch import nn


def squashed(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], classes), nn.Softmax(1))
