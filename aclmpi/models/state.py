"""A model's tensors."""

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
