"""What a round method asks of its clients, where the engine's own local training will do."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from aclmpi.engine.trainer.penalties import Proximal

# From a model, its client's number and a step to a term that is added to the loss, if any.
ClientPenalty = Callable[[nn.Module, int, int], Tensor | None]


@dataclass(frozen=True, kw_only=True)
class Phase:
    """Some epochs of SGD on a client's examples, which start with no momentum."""

    epochs: int
    trained: list[int] | None = None  # the places of the parameters that move; None is all


@dataclass(frozen=True, kw_only=True)
class LocalObjective:
    """The phases of a client's training in one round, and the terms beside its loss."""

    phases: list[Phase]
    penalty: ClientPenalty | None = None  # rules out training side by side
    proximal: Proximal | None = None
