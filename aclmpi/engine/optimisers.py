"""Updates over flat buffers. An optimiser is given the parts that this rank updates."""

from typing import Protocol

import torch
from torch import Tensor
from torch.optim.sgd import sgd


class Optimiser(Protocol):
    state: dict[str, list[Tensor]]  # each shaped like the parts; a checkpoint stores it by name

    def step(
        self,
        gradients: list[Tensor],
        lr: float,
        weight_decay: float = 0.0,
        skip: Tensor | None = None,
    ) -> None:
        """Update as many models as `gradients` has rows, and none if `skip` holds 1."""


class Sgd:
    def __init__(self, parameters: list[Tensor], momentum: float) -> None:
        self.parameters, self.momentum = parameters, momentum
        self.state = {"momentum": [torch.zeros_like(part) for part in parameters]}

    def step(
        self,
        gradients: list[Tensor],
        lr: float,
        weight_decay: float = 0.0,
        skip: Tensor | None = None,
    ) -> None:
        count = len(gradients[0])
        # The function, since the Optimizer class takes seconds to import the compiler.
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
