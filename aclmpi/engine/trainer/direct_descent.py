"""Plain SGD that never forms the gradient of a model's largest dense layer.

With a small batch, writing that gradient and reading it back costs more than the layer's
arithmetic. It is slopeᵀ · input, which one matrix product can add straight to the weights.
"""

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from aclmpi.engine.trainer.passes import JointPass, PassSettings
from aclmpi.engine.trainer.stacks import ModelStack

MIN_WEIGHTS = 2**17


def large_dense_layer(model: nn.Module) -> nn.Linear | None:
    """Return a model's largest dense layer, or None if none is large enough to gain."""
    dense = [module for module in model.modules() if isinstance(module, nn.Linear)]
    large = [layer for layer in dense if layer.weight.numel() >= MIN_WEIGHTS]
    return max(large, key=lambda layer: layer.weight.numel(), default=None)


class DirectDescent(JointPass):
    """A trainer's gradient source and its optimiser in one, for a stack of one model.

    The model must call each layer once in a pass, as the built-in ones do. The stack's gradient
    buffer is not used, so the trainer may have no penalties.
    """

    def __init__(self, stack: ModelStack, settings: PassSettings) -> None:
        super().__init__(stack, settings)
        (model,) = stack.models
        layer = large_dense_layer(model)
        assert layer is not None
        layer.register_forward_hook(self._note_pass)
        self._weight = layer.weight
        self._others: list[Tensor] = [
            parameter for parameter in model.parameters() if parameter is not layer.weight
        ]
        self.state: dict[str, list[Tensor]] = {}

    def step(
        self,
        gradients: list[Tensor],
        lr: float,
        taken: int,
        *,
        weight_decay: float = 0.0,
        skip: Tensor | None = None,
    ) -> None:
        """Move the model by what its last pass found. Only `lr` has a say."""
        with torch.no_grad():
            self._weight.addmm_(self._slope.T, self._layer_input, alpha=-lr)
            torch._foreach_add_(self._others, self._other_gradients, alpha=-lr)
        self._other_gradients.clear()

    def _note_pass(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:
            self._layer_input = inputs[0].detach()
            # An edge of the graph, since the ReLU that follows overwrites the output.
            self._layer_output = get_gradient_edge(output)

    def _backward(self, losses: Tensor, step: int) -> None:
        edges = [get_gradient_edge(parameter) for parameter in self._others]
        edges.append(self._layer_output)
        *self._other_gradients, self._slope = torch.autograd.grad(losses[0], edges)
