"""The built-in networks for vectors and images: plain modules that end in a linear layer."""

import math
from collections.abc import Sequence

from torch import nn

from aclmpi.errors import InputError
from aclmpi.models.fourier import Conv5x5

# Of one input: (features,) or (channels, height, width).
Shape = tuple[int, ...]

NORM_GROUPS = 32
# ResNet's usual stem divides each side by four, which leaves too little of images up to this side.
MAX_SMALL_SIDE = 64


def mlp(shape: Shape, outputs: int, hidden: Sequence[int]) -> nn.Module:
    """Return a network of dense layers with ReLU, of the widths `hidden`, on flattened inputs."""
    return nn.Sequential(*_dense_layers(math.prod(shape), hidden, outputs))


def cnn(
    shape: Shape,
    outputs: int,
    *,
    filters: Sequence[int],
    pooled: Sequence[bool],
    hidden: Sequence[int],
    kernel: int = 5,
    padding: int = 0,
) -> nn.Module:
    """Return a network of convolutions with ReLU, followed by dense layers of the widths `hidden`.

    `filters` and `pooled` have an entry for each convolution: its output channels, and whether
    2×2 max pooling follows it.
    """
    channels, height, width = shape
    trimmed = kernel - 1 - 2 * padding  # from each side's length, by one convolution
    layers: list[nn.Module] = []
    for count, pool in zip(filters, pooled, strict=True):
        layers.append(_convolution(channels, count, kernel=kernel, padding=padding))
        channels = count
        height, width = height - trimmed, width - trimmed
        if pool:
            # Pooling before ReLU is the same function, and leaves ReLU a quarter of the values.
            layers += [nn.MaxPool2d(2), nn.ReLU()]
            height, width = height // 2, width // 2
        else:
            layers.append(nn.ReLU(inplace=True))

    if min(height, width) < 1:
        _, image_height, image_width = shape
        raise InputError(
            f"Images of {image_height}×{image_width} are too small for this network. "
            "Use model.name: mlp or mnist-cnn."
        )
    return nn.Sequential(*layers, *_dense_layers(channels * height * width, hidden, outputs))


def resnet18(shape: Shape, outputs: int) -> nn.Module:
    """Return ResNet-18 with GroupNorm, which unlike BatchNorm no rank count affects."""
    from torchvision import models

    channels, height, width = shape
    model = models.resnet18(num_classes=outputs, norm_layer=_group_norm)
    filters = model.conv1.out_channels
    if max(height, width) <= MAX_SMALL_SIDE:
        model.conv1 = nn.Conv2d(channels, filters, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    else:
        model.conv1 = nn.Conv2d(channels, filters, 7, stride=2, padding=3, bias=False)
    return model


def _group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(NORM_GROUPS, channels)


def _convolution(channels: int, filters: int, *, kernel: int, padding: int) -> nn.Module:
    if kernel == 5:
        return Conv5x5(channels, filters, padding)
    return nn.Conv2d(channels, filters, kernel, padding=padding)


def _dense_layers(inputs: int, hidden: Sequence[int], outputs: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for width in hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU(inplace=True)]
        inputs = width
    layers.append(nn.Linear(inputs, outputs))
    return layers
