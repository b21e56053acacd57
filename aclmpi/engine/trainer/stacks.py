"""Copies of one model whose parameters are the rows of one flat buffer."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from aclmpi.models.scopes import Scopes
from aclmpi.models.state import load_state, parameter_count


def _store_gradients(
    loss: Tensor, leaves: Sequence[Tensor], targets: list[Tensor], places: list[int] | None
) -> None:
    if places is not None:
        leaves, targets = [leaves[i] for i in places], [targets[i] for i in places]
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    torch._foreach_copy_(targets, [g.to_dense() if g.is_sparse else g for g in gradients])


class ModelStack:
    """One reduction and one fused update then serve all the models. Frozen tensors exist once."""

    def __init__(self, template: nn.Module, count: int) -> None:
        scopes = Scopes(template)
        own, frozen = scopes.trained, {id(p): p for p in scopes.frozen}
        self.template, self.names = template, list(own)
        self._layout = [(p.shape, torch.empty_like(p).stride()) for p in own.values()]
        device = next(iter(own.values())).device
        shape = (count, parameter_count(template))
        self.parameters, self.gradients = (torch.zeros(shape, device=device) for _ in range(2))
        self.stacked = [view.requires_grad_() for view in self.views(self.parameters)]
        self.stacked_gradients = self.views(self.gradients)
        self.models, self.leaves = [], []
        for k in range(count):
            leaves = [nn.Parameter(view.detach()[k]) for view in self.stacked]
            with torch.no_grad():
                torch._foreach_copy_(list[Tensor](leaves), list[Tensor](own.values()))
            replaced = {id(p): leaf for p, leaf in zip(own.values(), leaves, strict=True)}
            self.models.append(copy.deepcopy(template, replaced | frozen))
            self.leaves.append(leaves)
        self.targets = [[view[k] for view in self.stacked_gradients] for k in range(count)]

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's place in a buffer, as (models, *shape), in the template's layout."""
        views, offset = [], 0
        for shape, strides in self._layout:
            views.append(flat.as_strided((len(flat), *shape), (flat.shape[1], *strides), offset))
            offset += shape.numel()
        return views

    def backward(self, k: int, loss: Tensor, places: list[int] | None = None) -> None:
        """Make model k's gradient that of `loss`, for all parameters or those at `places`."""
        _store_gradients(loss, self.leaves[k], self.targets[k], places)

    def forward_all(self, x: Tensor) -> Tensor:
        """The first len(x) models, each on its own batch, as batched matrix products."""

        def forward(parameters: list[Tensor], batch: Tensor) -> Tensor:
            named = dict(zip(self.names, parameters, strict=True))
            return torch.func.functional_call(self.template, named, (batch,), tie_weights=False)

        first = self.stacked if len(x) == len(self.models) else [p[: len(x)] for p in self.stacked]
        return torch.vmap(forward)(first, x)

    def backward_all(self, loss: Tensor, places: list[int] | None = None) -> None:
        _store_gradients(loss, self.stacked, self.stacked_gradients, places)

    def load(self, state: Mapping[str, Tensor]) -> None:
        for model in self.models:
            load_state(model, state)
