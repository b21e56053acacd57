"""Copies of one model whose parameters are the rows of one flat buffer."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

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


class Cohort:
    """One reduction and one fused update then serve all the models at once."""

    def __init__(self, template: nn.Module, count: int) -> None:
        own = trainable(template)
        self.template, self.names = template, list(own)
        self._layout = [(p.shape, torch.empty_like(p).stride()) for p in own.values()]
        device = next(iter(own.values())).device
        shape = (count, parameter_count(template))
        self.parameters, self.gradients, self.momenta = (
            torch.zeros(shape, device=device) for _ in range(3)
        )
        self.stacked = [view.requires_grad_() for view in self.views(self.parameters)]
        self.stacked_gradients = self.views(self.gradients)
        self.models, self.leaves = [], []
        for k in range(count):
            leaves = [nn.Parameter(view.detach()[k]) for view in self.stacked]
            with torch.no_grad():
                torch._foreach_copy_(list[Tensor](leaves), list[Tensor](own.values()))
            replaced = {id(p): leaf for p, leaf in zip(own.values(), leaves, strict=True)}
            self.models.append(copy.deepcopy(template, replaced))
            self.leaves.append(leaves)
        self.targets = [[view[k] for view in self.stacked_gradients] for k in range(count)]

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's place in a buffer, as (models, *shape), in the template's layout."""
        views, offset = [], 0
        for shape, strides in self._layout:
            views.append(flat.as_strided((len(flat), *shape), (flat.shape[1], *strides), offset))
            offset += shape.numel()
        return views

    def backward(self, k: int, loss: Tensor) -> None:
        """Make model k's gradient that of `loss`."""
        found = torch.autograd.grad(loss, self.leaves[k], materialize_grads=True)
        torch._foreach_copy_(self.targets[k], list(found))

    def forward_all(self, x: Tensor) -> Tensor:
        """Every model on its own batch, (models, n, ...), as batched matrix products."""

        def forward(parameters: list[Tensor], batch: Tensor) -> Tensor:
            named = dict(zip(self.names, parameters, strict=True))
            return torch.func.functional_call(self.template, named, (batch,), tie_weights=False)

        return torch.vmap(forward)(self.stacked, x)

    def backward_all(self, loss: Tensor) -> None:
        torch._foreach_copy_(self.stacked_gradients, list(torch.autograd.grad(loss, self.stacked)))

    def update(self, lr: float, momentum: float, skip: Tensor | None = None) -> None:
        """One SGD step for all models, or none if `skip` holds 1; the host is not told which."""
        if len(self.parameters):
            # The function, since the Optimizer class takes seconds to import the compiler.
            sgd(
                [self.parameters],
                [self.gradients],
                [self.momenta],
                fused=True,
                found_inf=skip,
                lr=lr,
                momentum=momentum,
                weight_decay=0.0,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )

    def snapshot(self, k: int) -> State:
        """All that model k needs in order to go on training."""
        state = {f"model/{name}": value for name, value in state_of(self.models[k]).items()}
        return state | {"momentum": self.momenta[k].to("cpu", copy=True)}

    def restore(self, k: int, snapshot: Mapping[str, Tensor]) -> None:
        self.momenta[k].copy_(snapshot["momentum"])
        self.models[k].load_state_dict(
            {name.removeprefix("model/"): v for name, v in snapshot.items() if name != "momentum"}
        )
