"""Terms of the objective that depend on the weights alone, and so need no backward pass."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Penalty(Protocol):
    def apply(self, parameters: list[Tensor], gradients: list[Tensor], rate: float) -> None:
        """Add the term's gradient to `gradients`, or move the parameters by it at this rate."""


@dataclass(frozen=True, kw_only=True)
class WeightDecay:
    """Weight decay whose strength differs by model or by weight.

    The lists have a tensor for each part of the parameters, which broadcasts against that part.
    """

    strengths: list[Tensor]
    anchors: list[Tensor] | None = None  # where it pulls, if not to 0
    decoupled: bool = False  # whether it shrinks the weights, and stays out of the gradient

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], rate: float) -> None:
        targets = parameters if self.decoupled else gradients
        scale = -rate if self.decoupled else 1
        for index, target in enumerate(targets):
            target.addcmul_(parameters[index], self.strengths[index], value=scale)
            if self.anchors:
                target.addcmul_(self.anchors[index], self.strengths[index], value=-scale)


@dataclass(frozen=True, kw_only=True)
class Proximal:
    """The term μ/2 ‖w − anchor‖², for models whose parameters are not divided into parts."""

    strength: float  # μ
    anchor: Tensor  # a weight vector: the parameters, which any buffers follow

    def apply(self, parameters: list[Tensor], gradients: list[Tensor], rate: float) -> None:
        (weights,) = parameters
        (gradient,) = gradients
        gradient.add_(weights - self.anchor[: weights.shape[1]], alpha=self.strength)
