"""Models that are loaded from, and read into, weight vectors.

A weight vector has a model's trained parameters and then its saved buffers, all as float32.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from aclmpi.engine.trainer.batch_norm import set_buffer
from aclmpi.engine.trainer.stacks import ModelStack
from aclmpi.models.scopes import Scopes
from aclmpi.models.state import State


class WorkingModels:
    """Models of one architecture that are built once, and take one weight vector after another.

    There may be several only if the architecture has no buffers.
    """

    def __init__(self, template: nn.Module, count: int) -> None:
        self.stack = ModelStack(template, count)
        self.first = self.stack.models[0]
        self.parameter_count = self.stack.parameters.shape[1]
        self.scopes = Scopes(self.first)
        self._buffers = self.scopes.buffers
        self._is_frozen = [self.scopes.is_frozen(buffer) for buffer in self._buffers]
        self._sizes = [self.parameter_count, *(buffer.numel() for buffer in self._buffers)]
        self.initial = self.vector().clone()  # the template's

    def __len__(self) -> int:
        return len(self.stack.models)

    def vector(self, index: int = 0) -> Tensor:
        """Return a model's weight vector. It may be a view, which the next `load` overwrites."""
        parameters = self.stack.parameters[index]
        if not self._buffers:
            return parameters
        return torch.cat([parameters, *(buffer.flatten().float() for buffer in self._buffers)])

    def load(self, vector: Tensor, index: int = 0) -> nn.Module:
        """Give one of the models these weights, and return it."""
        parameters, *by_buffer = vector.split(self._sizes)
        self.stack.parameters[index].copy_(parameters)
        for buffer, values, frozen in zip(self._buffers, by_buffer, self._is_frozen, strict=True):
            if not frozen:  # which must stay exact, while even a mean of equal values is rounded
                set_buffer(buffer, values)
        return self.stack.models[index]

    def to_state(self, vector: Tensor) -> State:
        """Return a weight vector as a `state_dict`. It overwrites the first model."""
        tensors = self.load(vector).state_dict(keep_vars=True)
        state = {}
        for name, tensor in tensors.items():
            values = tensor.detach()
            state[name] = values if self.scopes.is_frozen(tensor) else values.clone()
        return state

    @torch.no_grad()
    def take_state(self, state: Mapping[str, Tensor]) -> State:
        """Load those entries of `state` that the first model has, and return all the others."""
        tensors = self.first.state_dict(keep_vars=True)
        others = {}
        for name, values in state.items():
            if name not in tensors:
                others[name] = values.detach()
            elif not self.scopes.is_frozen(tensors[name]):
                tensors[name].copy_(values)
        return others
