"""The features that clients summarise: of raw inputs, of a warmed-up model, or pretrained."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import ModelConfig
from aclmpi.data.features.encoding import Encoding
from aclmpi.errors import InputError
from aclmpi.models.inference import in_batches
from aclmpi.models.layers import representation
from aclmpi.models.outside import torchvision_model
from aclmpi.models.text import BagOfWords

PRETRAINED = ModelConfig(name="resnet18", pretrained="hf:timm/resnet18.a1_in1k")
PRETRAINED_SIDE = 64
MAX_RAW_SIDE = 32


def pretrained_network(encoding: Encoding) -> nn.Module:
    shape = encoding.input_shape
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError("plan.features: pretrained needs grey or colour images. Use random.")
    network = torchvision_model(PRETRAINED, shape, None, True, [])
    if min(shape[1:]) >= PRETRAINED_SIDE:
        return network
    return nn.Sequential(nn.Upsample(PRETRAINED_SIDE, mode="bilinear"), network)


def describe(
    network: nn.Module | None, inputs: Callable[[Tensor], Tensor], rows: Tensor, encoding: Encoding
) -> np.ndarray:
    """A vector for each of `rows`: its last hidden layer in `network`, or else its input."""

    def vectors(part: Tensor) -> Tensor:
        x = inputs(part)
        if network is not None:
            return representation(network, x)
        if encoding.text:
            return BagOfWords(encoding.text)(x)
        if x.ndim == 4 and max(x.shape[2:]) > MAX_RAW_SIDE:
            x = nn.functional.adaptive_avg_pool2d(x, MAX_RAW_SIDE)
        return x.flatten(1)

    return (
        in_batches(network or nn.Identity(), rows, math.prod(encoding.shape), vectors)
        .to("cpu", torch.float32)
        .numpy()
    )
