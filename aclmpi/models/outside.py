"""Models that aclmpi did not write: the user's own, and torchvision's."""

import inspect
import re
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from aclmpi.config import ModelConfig
from aclmpi.errors import InputError, listing, suggest
from aclmpi.models.networks import Shape
from aclmpi.models.state import load_state
from aclmpi.plugins import Code, blamed, brief

DOTTED = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])")


def own_model(
    config: ModelConfig, shape: Shape, classes: int, fetch: bool, code: Code
) -> nn.Module:
    """`package.module:function`, called as `function(input_shape, classes)`."""
    function, short = code.find(config.name), config.name.partition(":")[2]
    with blamed(f"model.name {config.name}", f"It is called as {short}({shape}, {classes})."):
        model = function(shape, classes) if inspect.signature(function).parameters else function()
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
        options["transform_input"] = config.pretrained is True  # as those weights were trained
    model = models.get_model(name, **options)
    if fetch and config.pretrained is True:
        try:
            state = models.get_model_weights(name).DEFAULT.get_state_dict(
                progress=False, check_hash=True, weights_only=True
            )
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Could not download torchvision's weights for {name} ({brief(error)}). "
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
                f"Could not download {source} ({brief(error)}). Check the name; on a node "
                "without internet, copy the Hugging Face cache there first."
            ) from None
    try:
        state = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the weights {source} ({brief(error)}). "
            "model.pretrained takes true, a .safetensors file, or hf:OWNER/NAME."
        ) from None
    _load_matching(model, state, source)


def _load_matching(model: nn.Module, state: dict[str, Tensor], source: str) -> None:
    """Every parameter must be there, but for the last layer's: its classes may be other ones."""
    own = model.state_dict(keep_vars=True)
    # DenseNets were published with names such as norm.1, which modules may no longer have.
    state = {DOTTED.sub(r"\1\2", k): v for k, v in state.items()} | state
    fitting = {k: v for k, v in state.items() if k in own and v.shape == own[k].shape}
    names, loaded = dict(model.named_parameters()), {id(own[name]) for name in fitting}
    head = [*names][-1].rpartition(".")[0] if names else ""
    # Tied tensors are saved under one of their names.
    lacking = [n for n, p in names.items() if id(p) not in loaded and n.rpartition(".")[0] != head]
    if lacking or not fitting:
        raise InputError(
            f"The weights of {source} do not fit this model: they lack "
            f"{listing(lacking or names, 3)}. Use weights from the same architecture."
        )
    load_state(model, fitting, strict=False)
