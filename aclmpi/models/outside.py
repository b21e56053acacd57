"""Models that aclmpi did not write: the user's own, and torchvision's."""

import importlib
import inspect
import os
import sys
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from aclmpi.config import ModelConfig
from aclmpi.errors import InputError, listing, suggest
from aclmpi.models.networks import Shape


def own_model(config: ModelConfig, shape: Shape, classes: int, fetch: bool) -> nn.Module:
    """`package.module:function`, called as `function(input_shape, classes)`."""
    module_name, _, function_name = config.name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(
            f"model.name {config.name}: cannot import {module_name} ({_brief(error)}). "
            "Install it, run from its folder, or add that folder to PYTHONPATH."
        ) from None
    function = getattr(module, function_name, None)
    if not callable(function):
        known = [name for name, item in vars(module).items() if callable(item)]
        raise InputError(f"{module_name} has no '{function_name}'. {suggest(function_name, known)}")
    try:
        model = function(shape, classes) if inspect.signature(function).parameters else function()
    except Exception as error:
        raise InputError(
            f"model.name {config.name} failed ({_brief(error)}). "
            f"It is called as {function_name}({shape}, {classes})."
        ) from None
    if not isinstance(model, nn.Module):
        raise InputError(f"{config.name} returned {type(model).__name__}. Return an nn.Module.")
    if config.pretrained is True:
        raise InputError("For your own model, set model.pretrained to a .safetensors file.")
    if isinstance(config.pretrained, str) and fetch:
        _load_pretrained(model, config.pretrained)
    return model


class _AsColour(nn.Module):
    """Lets a network made for colour images take grey ones."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x.expand(-1, 3, -1, -1))


def torchvision_model(
    config: ModelConfig, shape: Shape, classes: int | None, fetch: bool, built_in: list[str]
) -> nn.Module:
    """With `classes` None, the network keeps the head that it was published with."""
    from torchvision import models

    name, known = config.name.removeprefix("torchvision:"), models.list_models(models)
    if name not in known:
        if name in built_in:
            raise InputError(f"{name} has no pretrained weights. Remove model.pretrained.")
        raise InputError(
            f"model.name '{config.name}' is not built in, not in torchvision, and not "
            f"package.module:function. {suggest(name, [*built_in, *known])}"
        )
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError(
            f"{name} needs grey or colour images, and the inputs are {shape}. Use mlp."
        )
    options: dict[str, Any] = {"num_classes": classes} if classes else {}
    if name in ("googlenet", "inception_v3"):
        options |= {"aux_logits": False, "init_weights": True}
    model = models.get_model(name, **options)
    if fetch and config.pretrained is True:
        try:
            state = models.get_model_weights(name).DEFAULT.get_state_dict(
                progress=False, check_hash=True, weights_only=True
            )
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Could not download torchvision's weights for {name} ({_brief(error)}). "
                "Set model.pretrained to a .safetensors file, or to hf:OWNER/NAME."
            ) from None
        _load_matching(model, state, f"torchvision's {name}")
    elif fetch and isinstance(config.pretrained, str):
        _load_pretrained(model, config.pretrained)
    return model if shape[0] == 3 else _AsColour(model)


def _load_pretrained(model: nn.Module, source: str) -> None:
    path = source
    if source.startswith("hf:"):
        from huggingface_hub import hf_hub_download

        try:
            path = hf_hub_download(source.removeprefix("hf:"), "model.safetensors")
        except Exception as error:
            raise InputError(
                f"Could not download {source} ({_brief(error)}). Check the name; on a node "
                "without internet, copy the Hugging Face cache there first."
            ) from None
    try:
        state = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the weights {source} ({_brief(error)}). "
            "model.pretrained takes true, a .safetensors file, or hf:OWNER/NAME."
        ) from None
    _load_matching(model, state, source)


def _load_matching(model: nn.Module, state: dict[str, Tensor], source: str) -> None:
    """Every parameter must be there, but for the last layer's: its classes may be other ones."""
    own = model.state_dict()
    fitting = {k: v for k, v in state.items() if k in own and v.shape == own[k].shape}
    names = [name for name, _ in model.named_parameters()]
    head = names[-1].rpartition(".")[0] if names else ""
    lacking = [n for n in names if n not in fitting and n.rpartition(".")[0] != head]
    if lacking or not fitting:
        raise InputError(
            f"The weights of {source} do not fit this model: they lack "
            f"{listing(lacking or names, 3)}. Use weights from the same architecture."
        )
    model.load_state_dict(fitting, strict=False)


def checked(model: nn.Module, name: str, shape: Shape, classes: int) -> nn.Module:
    """Refuse now a model that would fail at its first step."""
    try:
        with torch.no_grad():
            output = model.float().eval()(torch.zeros(2, *shape))
    except Exception as error:
        raise InputError(
            f"Model {name} cannot take inputs of shape {('n', *shape)} ({_brief(error)}). "
            "Change the model, or the size of the inputs."
        ) from None
    if not isinstance(output, Tensor) or output.shape != (2, classes):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"Model {name} returns {found} for 2 examples. It must return logits, (2, {classes})."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"Model {name} has nothing to train. Leave some parameters unfrozen.")
    return model.train()


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
