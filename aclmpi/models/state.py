"""A model's tensors."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

State = dict[str, Tensor]


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def parameter_count(model: nn.Module) -> int:
    return sum(p.numel() for p in trainable(model).values())


def state_of(model: nn.Module) -> State:
    """A copy on the host that shares no storage, as safetensors wants it."""
    return {
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in model.state_dict().items()
    }


def load_state(model: nn.Module, state: Mapping[str, Tensor], strict: bool = True) -> None:
    """A file has no place for the modules' versions, which some insist on."""
    versioned = OrderedDict(state)
    vars(versioned).update(vars(model.state_dict()))
    model.load_state_dict(versioned, strict)


def _unsaved(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for prefix, module in model.named_modules():
        plain = [name for name, value in vars(module).items() if isinstance(value, Tensor)]
        for name in (*plain, *sorted(module._non_persistent_buffers_set)):
            if (value := getattr(module, name, None)) is not None and not value.requires_grad:
                yield f"{prefix}.{name}", module, name


def constants_of(model: nn.Module) -> State:
    """The tensors that `state_dict` leaves out. They may be random, and so other ones next time."""
    found = {key: getattr(module, name) for key, module, name in _unsaved(model)}
    dense = {key: value for key, value in found.items() if value.layout == torch.strided}
    return {key: value.to("cpu", copy=True).contiguous() for key, value in dense.items()}


def load_constants(model: nn.Module, constants: Mapping[str, Tensor]) -> None:
    for key, module, name in list(_unsaved(model)):
        if key in constants:
            setattr(module, name, constants[key].to(getattr(module, name).device, copy=True))
