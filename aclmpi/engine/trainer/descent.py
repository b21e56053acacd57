"""Plain SGD that never forms the gradient of a model's largest dense layer.

With a small batch, writing that gradient and reading it back costs more than the layer's
arithmetic. It is slopeᵀ · input, which one matrix product can add straight to the weights.
"""

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

MIN_WEIGHTS = 2**17


def large_dense_layer(model: nn.Module) -> nn.Linear | None:
    layers = [
        m for m in model.modules() if isinstance(m, nn.Linear) and m.weight.numel() >= MIN_WEIGHTS
    ]
    return max(layers, key=lambda layer: layer.weight.numel(), default=None)


class DirectDescent:
    """For built-in models, which call each layer once in a pass."""

    def __init__(self, model: nn.Module, layer: nn.Linear) -> None:
        self.weight = layer.weight
        self.others: list[Tensor] = [p for p in model.parameters() if p is not layer.weight]
        layer.register_forward_hook(self._note)

    def _note(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:  # an edge, since the ReLU that follows overwrites the output
            self._input, self._edge = inputs[0].detach(), get_gradient_edge(output)

    def step(self, loss: Tensor, lr: float) -> None:
        edges = [*map(get_gradient_edge, self.others), self._edge]
        *gradients, slope = torch.autograd.grad(loss, edges)
        with torch.no_grad():
            self.weight.addmm_(slope.T, self._input, alpha=-lr)
            torch._foreach_add_(self.others, gradients, alpha=-lr)
