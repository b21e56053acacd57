"""The built-in networks: plain modules for one device. Each ends in a linear layer."""

import math
from collections.abc import Sequence

from torch import nn

from aclmpi.errors import InputError
from aclmpi.models.fourier import Conv5x5

Shape = tuple[int, ...]


def _dense(width: int, hidden: Sequence[int], classes: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for size in hidden:
        layers += [nn.Linear(width, size), nn.ReLU(inplace=True)]
        width = size
    return [*layers, nn.Linear(width, classes)]


def mlp(shape: Shape, classes: int, hidden: Sequence[int]) -> nn.Module:
    return nn.Sequential(*_dense(math.prod(shape), hidden, classes))


def cnn(
    shape: Shape,
    classes: int,
    *,
    filters: Sequence[int],
    pooled: Sequence[bool],
    hidden: Sequence[int],
    kernel: int = 5,
    padding: int = 0,
) -> nn.Module:
    """Pooling comes before ReLU: the same function, on a quarter of the values."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for count, pool in zip(filters, pooled, strict=True):
        if kernel == 5:
            layers.append(Conv5x5(channels, count, padding))
        else:
            layers.append(nn.Conv2d(channels, count, kernel, padding=padding))
        layers += [nn.MaxPool2d(2), nn.ReLU()] if pool else [nn.ReLU(inplace=True)]
        channels = count
        height, width = ((n + 2 * padding - kernel + 1) // (1 + pool) for n in (height, width))
    if min(height, width) < 1:
        raise InputError(
            f"Images of {shape[1]}×{shape[2]} are too small for this network. "
            "Use model.name: mlp or mnist-cnn."
        )
    return nn.Sequential(*layers, *_dense(channels * height * width, hidden, classes))


def resnet18(shape: Shape, classes: int) -> nn.Module:
    """With GroupNorm, which no rank count affects; small images keep their size in the stem."""
    from torchvision.models import resnet18

    model = resnet18(num_classes=classes, norm_layer=lambda channels: nn.GroupNorm(32, channels))
    if max(shape[1:]) <= 64:
        model.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    else:
        model.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    return model
