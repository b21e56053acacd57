"""Models by name: built in, from torchvision, or the user's own. They know nothing of ranks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from aclmpi.config import ModelConfig
from aclmpi.errors import InputError
from aclmpi.models.networks import Shape, cnn, mlp, resnet18
from aclmpi.models.outside import checked, own_model, torchvision_model
from aclmpi.models.text import Lstm, Tokens, bag_mlp
from aclmpi.seeding import torch_seed

_two = partial(cnn, pooled=(True, True))
IMAGE_MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "mnist-cnn": partial(_two, filters=(32, 64), hidden=(512,), padding=2),
    "cifar-cnn": partial(_two, filters=(64, 64), hidden=(384, 192), padding=2),
    "femnist-cnn": partial(_two, filters=(32, 64), hidden=(2048,), padding=2),
    "lenet": partial(_two, filters=(6, 16), hidden=(120, 84)),
    "lenet-shallow": partial(_two, filters=(6, 16), hidden=(120,)),
    "small-cnn": partial(
        cnn, filters=(32, 64, 64), pooled=(True, True, False), hidden=(64,), kernel=3
    ),
    "pfl-cnn": partial(cnn, filters=(32, 64), pooled=(False, True), hidden=(128,), kernel=3),
    "fedhenn-cnn": partial(_two, filters=(64, 64), hidden=(120, 64)),
    "fedhenn-cnn-shallow": partial(_two, filters=(64, 64), hidden=(120,)),
    "fedhenn-cnn-wide": partial(_two, filters=(64, 128), hidden=(256, 128)),
    "resnet18": resnet18,
}
BUILT_IN = ("mlp", "lstm", *IMAGE_MODELS)


def is_built_in(config: ModelConfig) -> bool:
    return not config.pretrained and config.name in BUILT_IN


def build_model(
    config: ModelConfig,
    shape: Shape,
    classes: int,
    seed: int = 0,
    fetch: bool = True,
    text: Tokens | None = None,
) -> nn.Module:
    """The same initial weights on every rank. `fetch=False` leaves pretrained weights out."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(torch_seed(seed, "initial weights"))
        if ":" in config.name and not config.name.startswith("torchvision:"):
            return checked(own_model(config, shape, classes, fetch), config.name, shape, classes)
        if not is_built_in(config):
            model = torchvision_model(config, shape, classes, fetch, list(BUILT_IN))
            return checked(model, config.name, shape, classes)
        if config.name == "mlp":
            if text:
                return bag_mlp(shape, classes, text, config.hidden)
            return mlp(shape, classes, config.hidden)
        if config.name == "lstm":
            if text is None:
                raise InputError(
                    "model.name lstm needs text, and the data has none. "
                    "Name a table's column in data.text, or use another model."
                )
            return Lstm(shape, classes, text)
        if len(shape) != 3:
            raise InputError(
                f"model.name {config.name} needs images, and the inputs are vectors. Use mlp."
            )
        return IMAGE_MODELS[config.name](shape, classes).to(memory_format=torch.channels_last)
