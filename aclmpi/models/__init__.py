"""Models by name: built in, from torchvision, or the user's own. They know nothing of ranks."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import nn

from aclmpi.config import ModelConfig
from aclmpi.errors import InputError
from aclmpi.models.adapting import LOGITS, OutputRule, adapted, keep_in_place
from aclmpi.models.footprint import check_fits
from aclmpi.models.networks import Shape, cnn, mlp, resnet18
from aclmpi.models.outside import own_model, torchvision_model
from aclmpi.models.text import Lstm, Tokens, bag_mlp
from aclmpi.plugins import Code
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


def names_code(config: ModelConfig) -> bool:
    return ":" in config.name and not config.name.startswith("torchvision:")


def build_model(
    config: ModelConfig,
    shape: Shape,
    width: int,
    seed: int = 0,
    fetch: bool = True,
    text: Tokens | None = None,
    rule: OutputRule | None = LOGITS,
    code: Code | None = None,
) -> nn.Module:
    """The same initial weights on every rank. `fetch=False` leaves pretrained weights out."""
    with _seeded(torch_seed(seed, "initial weights")):
        if is_built_in(config):
            with torch.device("meta"):
                check_fits(_built_in(config, shape, width, text), config)
            return keep_in_place(_built_in(config, shape, width, text))
        if names_code(config):
            model = own_model(config, shape, width, fetch, code or Code())
        else:
            # A run that stored no task for its models also had no `transform_input`.
            config = config if rule else config.model_copy(update={"pretrained": False})
            model = torchvision_model(config, shape, width, fetch, list(BUILT_IN))
        return adapted(keep_in_place(model), config.name, shape, width, rule)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Each global generator that a user's function may draw from."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _built_in(config: ModelConfig, shape: Shape, width: int, text: Tokens | None) -> nn.Module:
    if config.name == "mlp":
        if text:
            return bag_mlp(shape, width, text, config.hidden)
        return mlp(shape, width, config.hidden)
    if config.name == "lstm":
        if text is None:
            raise InputError(
                "model.name lstm needs text, and the data has none. "
                "Name a table's column in data.text, or use another model."
            )
        return Lstm(shape, width, text)
    if len(shape) != 3:
        raise InputError(
            f"model.name {config.name} needs images, and the inputs are vectors. Use mlp."
        )
    return IMAGE_MODELS[config.name](shape, width).to(memory_format=torch.channels_last)
