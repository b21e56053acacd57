"""Each example's gradient, and their sum once each is clipped."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from aclmpi.models.state import trainable

# For each parameter: the examples' gradients (n, size) and None; or (n, rows) and (n, columns),
# whose outer products they are. A dense layer's are then never formed.
Factors = list[tuple[Tensor, Tensor | None]]
# From outputs, and each example's row of further tensors, to each example's loss.
Losses = Callable[..., Tensor]


def scales(squares: Tensor, bound: float) -> Tensor:
    """What brings values of these squared lengths to 1 at most, in units of `bound`."""
    return (1 / (squares.sqrt() * (1 + 1e-6)).clamp(min=bound)).nan_to_num(0)


def clipped_sum(factors: Factors, bound: float, weights: Tensor) -> Tensor:
    """Flat, in units of `bound`. An example whose gradient is not finite counts as 0."""
    squares = torch.stack(
        [_squares(a) if b is None else _squares(a) * _squares(b) for a, b in factors]
    ).sum(0)
    weights = weights * scales(squares, bound)
    if not (sound := squares.isfinite()).all():
        factors = [(a[sound], None if b is None else b[sound]) for a, b in factors]
        weights = weights[sound]
    sums = [weights @ a if b is None else (a * weights[:, None]).T @ b for a, b in factors]
    return torch.cat([part.flatten() for part in sums])


def _squares(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).square()


class PerExample:
    """Has its own copy of a model, so that nothing that it sees can stay in one that is stored."""

    def __init__(self, template: nn.Module, losses: Losses, plain: bool) -> None:
        """`plain` says that the model and the loss are built in, and keep examples apart."""
        self.model, self.losses = copy.deepcopy(template), losses
        self.parameters = trainable(self.model)
        self.layers = [m for m in self.model.modules() if any(True for _ in m.parameters(False))]
        simple = (isinstance(m, nn.Linear | nn.Conv2d) and m.bias is not None for m in self.layers)
        self.closed_form = plain and isinstance(template, nn.Sequential) and all(simple)

    def __call__(self, x: Tensor, *more: Tensor) -> Factors:
        return self._by_layers(x, more) if self.closed_form else self._by_vmap(x, more)

    def _by_layers(self, x: Tensor, more: tuple[Tensor, ...]) -> Factors:
        inputs, edges = [], []
        for module in self.model.children():
            before, x = x, module(x)
            if module in self.layers:  # an edge, since the ReLU that follows overwrites the output
                inputs.append(before.detach())
                edges.append(get_gradient_edge(x))
        slopes = torch.autograd.grad(self.losses(x, *more).sum(), edges)
        factors: Factors = []
        for layer, seen, slope in zip(self.layers, inputs, slopes, strict=True):
            if isinstance(layer, nn.Conv2d):
                factors += [(_kernels(layer, seen, slope), None), (slope.sum((2, 3)), None)]
            else:
                factors += [(slope, seen), (slope, None)]
        return factors

    def _by_vmap(self, x: Tensor, more: tuple[Tensor, ...]) -> Factors:
        def loss(parameters: dict[str, Tensor], one: Tensor, *rest: Tensor) -> Tensor:
            outputs = torch.func.functional_call(self.model, parameters, (one[None],))
            return self.losses(outputs, *(each[None] for each in rest)).sum()

        values = {name: p.detach() for name, p in self.parameters.items()}
        each = torch.vmap(
            torch.func.grad(loss), (None, *[0] * (1 + len(more))), randomness="different"
        )
        return [(g.reshape(len(x), -1), None) for g in each(values, x, *more).values()]


def _kernels(layer: nn.Conv2d, x: Tensor, slope: Tensor) -> Tensor:
    """Of a convolution with stride 1: each example's slopes times its patches."""
    (height, width), pad = layer.kernel_size, int(layer.padding[0])
    patches = (
        nn.functional.pad(x, [pad] * 4).permute(0, 2, 3, 1).unfold(1, height, 1).unfold(2, width, 1)
    )
    patches = (
        patches.permute(0, 1, 2, 4, 5, 3).flatten(3).flatten(1, 2)
    )  # channels last copy fastest
    found = (slope.flatten(2) @ patches).unflatten(2, (height, width, -1))
    return found.permute(0, 1, 4, 2, 3).flatten(1)
