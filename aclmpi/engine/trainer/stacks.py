"""Copies of one model whose parameters are the rows of one flat buffer."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from aclmpi.models.scopes import Scopes, load_sent_state
from aclmpi.models.state import parameter_count


class ModelStack:
    """Copies of a template, all of which one reduction and one fused update serve.

    `parameters` and `gradients` are (models, trained weights). Each of `models` is an ordinary
    module whose parameters are views of its row. Frozen tensors exist once, in the template.
    """

    def __init__(self, template: nn.Module, count: int) -> None:
        self._template = template
        self._scopes = Scopes(template)
        device = next(iter(self._scopes.trained.values())).device
        shape = (count, parameter_count(template))
        self.parameters = torch.zeros(shape, device=device)
        self.gradients = torch.zeros(shape, device=device)

        # Each parameter, for all models at once: the leaves of a batched pass.
        self._stacked = [view.requires_grad_() for view in self._views(self.parameters)]
        self._stacked_gradients = self._views(self.gradients)
        # The same memory, model by model: the leaves of a single model's pass.
        self._leaves: list[list[Tensor]] = []
        self._leaf_gradients: list[list[Tensor]] = []
        self.models: list[nn.Module] = []
        for index in range(count):
            leaves: list[Tensor] = [nn.Parameter(view.detach()[index]) for view in self._stacked]
            self._leaves.append(leaves)
            self._leaf_gradients.append([view[index] for view in self._stacked_gradients])
            self.models.append(self._copy_template(leaves))

    def backward(self, index: int, loss: Tensor, places: list[int] | None = None) -> None:
        """Make one model's gradient that of `loss`, for all parameters or those at `places`."""
        _store_gradients(loss, self._leaves[index], self._leaf_gradients[index], places)

    def forward_all(self, inputs: Tensor) -> Tensor:
        """Return the outputs of the first len(inputs) models, each on its own batch.

        They are computed together, as batched matrix products.
        """
        parameters = self._stacked
        if len(inputs) < len(self.models):
            parameters = [stacked[: len(inputs)] for stacked in parameters]
        return torch.vmap(self._forward_one)(parameters, inputs)

    def backward_all(self, loss: Tensor, places: list[int] | None = None) -> None:
        """Make all models' gradients those of a `loss` that comes from `forward_all`."""
        _store_gradients(loss, self._stacked, self._stacked_gradients, places)

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Give every model the same weights, from a stored model."""
        for model in self.models:
            load_sent_state(model, state)

    def _views(self, flat: Tensor) -> list[Tensor]:
        """Return each parameter's part of a buffer, as (models, *shape).

        The views keep the template's order in memory, such as channels last.
        """
        models, width = flat.shape
        views = []
        offset = 0
        for parameter in self._scopes.trained.values():
            strides = torch.empty_like(parameter).stride()
            views.append(flat.as_strided((models, *parameter.shape), (width, *strides), offset))
            offset += parameter.numel()
        return views

    def _copy_template(self, leaves: list[Tensor]) -> nn.Module:
        """Return a copy of the template whose trained parameters are `leaves`, with its values."""
        originals: list[Tensor] = list(self._scopes.trained.values())
        with torch.no_grad():
            torch._foreach_copy_(leaves, originals)
        # deepcopy takes what its memo has for an object's id in place of a copy.
        memo = {id(original): leaf for original, leaf in zip(originals, leaves, strict=True)}
        memo |= {id(parameter): parameter for parameter in self._scopes.frozen}
        return copy.deepcopy(self._template, memo)

    def _forward_one(self, parameters: list[Tensor], inputs: Tensor) -> Tensor:
        by_name = dict(zip(self._scopes.trained, parameters, strict=True))
        return torch.func.functional_call(self._template, by_name, (inputs,), tie_weights=False)


def _store_gradients(
    loss: Tensor, leaves: Sequence[Tensor], targets: list[Tensor], places: list[int] | None
) -> None:
    """Write the gradient of `loss` by each leaf into its target, for all or those at `places`."""
    if places is not None:
        leaves = [leaves[place] for place in places]
        targets = [targets[place] for place in places]
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    dense = [gradient.to_dense() if gradient.is_sparse else gradient for gradient in gradients]
    torch._foreach_copy_(targets, dense)
