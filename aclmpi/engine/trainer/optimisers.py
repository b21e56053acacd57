"""Updates over flat buffers. An optimiser is given the parts that this rank updates."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# The functions, since the Optimizer classes take seconds to import the compiler.
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd


class Optimiser(Protocol):
    state: dict[str, list[Tensor]]  # each shaped like the parts; a checkpoint stores it by name

    def step(
        self,
        gradients: list[Tensor],
        lr: float,
        taken: int,
        weight_decay: float = 0.0,
        skip: Tensor | None = None,
    ) -> None:
        """The update after `taken` others, for as many models as `gradients` has rows; or for
        none, if `skip` holds 1."""


class Sgd:
    def __init__(self, parameters: list[Tensor], momentum: float) -> None:
        self.parameters, self.momentum = parameters, momentum
        self.state = {"momentum": [torch.zeros_like(part) for part in parameters]}

    def step(
        self,
        gradients: list[Tensor],
        lr: float,
        taken: int,
        weight_decay: float = 0.0,
        skip: Tensor | None = None,
    ) -> None:
        count = len(gradients[0])
        sgd(
            [part[:count] for part in self.parameters],
            list(gradients),
            [part[:count] for part in self.state["momentum"]],
            fused=True,
            found_inf=skip,
            lr=lr,
            momentum=self.momentum,
            weight_decay=weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )


class AdamW:
    """`momentum` is β₁."""

    def __init__(self, parameters: list[Tensor], momentum: float) -> None:
        self.parameters, self.momentum = parameters, momentum
        self.state = {
            name: [torch.zeros_like(part) for part in parameters]
            for name in ("momentum", "squares")
        }

    def step(
        self,
        gradients: list[Tensor],
        lr: float,
        taken: int,
        weight_decay: float = 0.0,
        skip: Tensor | None = None,
    ) -> None:
        count = len(gradients[0])
        adamw(
            [part[:count] for part in self.parameters],
            list(gradients),
            [part[:count] for part in self.state["momentum"]],
            [part[:count] for part in self.state["squares"]],
            [],
            [part.new_full((), taken) for part in gradients],
            fused=True,
            found_inf=skip,
            amsgrad=False,
            beta1=self.momentum,
            beta2=0.999,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )


class Kind(NamedTuple):
    make: Callable[[list[Tensor], float], Optimiser]
    buffers: int  # in its state
    decoupled: bool  # whether weight decay shrinks the weights, and stays out of the gradient


OPTIMISERS = {"sgd": Kind(Sgd, 1, False), "adamw": Kind(AdamW, 2, True)}
