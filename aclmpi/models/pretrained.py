"""Loading published weights into a network whose last layer may be for other classes."""

import re

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from aclmpi.errors import InputError, listing
from aclmpi.models.state import State, layer_of, load_state
from aclmpi.plugins import brief

HUB_PREFIX = "hf:"
# DenseNets were published with names such as norm.1, where their modules say norm1.
DOTTED_DENSENET_NAME = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])")


def load_pretrained(model: nn.Module, source: str) -> None:
    """Load weights from `source`, which is a .safetensors file or hf:OWNER/NAME."""
    path = _download_from_hub(source) if source.startswith(HUB_PREFIX) else source
    try:
        state = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the weights {source} ({brief(error)}). "
            "model.pretrained takes true, a .safetensors file, or hf:OWNER/NAME."
        ) from None
    _load_matching(model, state, source)


def load_torchvision_weights(model: nn.Module, name: str) -> None:
    """Load torchvision's default weights for its model `name`, downloading them if need be."""
    from torchvision import models

    try:
        weights = models.get_model_weights(name).DEFAULT
        state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Could not download torchvision's weights for {name} ({brief(error)}). "
            "Set model.pretrained to a .safetensors file, or to hf:OWNER/NAME."
        ) from None
    _load_matching(model, state, f"torchvision's {name}")


def _download_from_hub(source: str) -> str:
    """Return the path of a Hugging Face repository's weights, in the cache."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(source.removeprefix(HUB_PREFIX), "model.safetensors")
    except Exception as error:
        raise InputError(
            f"Could not download {source} ({brief(error)}). Check the name; on a node "
            "without internet, copy the Hugging Face cache there first."
        ) from None


def _load_matching(model: nn.Module, state: State, source: str) -> None:
    """Load the tensors of `state` that fit by name and shape. Only the last layer may lack its."""
    undotted = {DOTTED_DENSENET_NAME.sub(r"\1\2", name): tensor for name, tensor in state.items()}
    own = model.state_dict(keep_vars=True)
    fitting = {}
    for name, tensor in (undotted | state).items():
        if name in own and tensor.shape == own[name].shape:
            fitting[name] = tensor

    parameters = dict(model.named_parameters())
    head = layer_of(list(parameters)[-1]) if parameters else ""
    # By identity, since tied tensors are saved under only one of their names.
    covered = {id(own[name]) for name in fitting}
    lacking = [
        name
        for name, parameter in parameters.items()
        if id(parameter) not in covered and layer_of(name) != head
    ]
    if lacking or not fitting:
        raise InputError(
            f"The weights of {source} do not fit this model: they lack "
            f"{listing(lacking or parameters, 3)}. Use weights from the same architecture."
        )
    load_state(model, fitting, strict=False)
