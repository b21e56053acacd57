"""What is to be trained, and what the loop asks of whoever trains it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array
from torch import nn

from aclmpi.errors import InputError
from aclmpi.models.state import State

if TYPE_CHECKING:
    from aclmpi.engine.rounds import RoundMethod

CURVE_POINTS = 100
# The number under which a round-based job is scheduled, and its shared models are checkpointed.
SHARED = -1


class Diverged(InputError):
    """A model is no longer finite. Every rank of its team raises this at the same step."""


@dataclass(frozen=True)
class Job:
    """One method's training. A round-based job counts rounds as its steps."""

    name: str
    groups: np.ndarray  # each client's model
    weights: csr_array  # (models, clients); rows sum to 1
    steps: int
    lr: float
    label_prior: bool = False
    base: str | None = None  # the job whose one model these start from
    rounds: "type[RoundMethod] | None" = None
    stride: int = 1  # steps between the points at which a team holds the same models
    evaluations: int = 1

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names under which its models are scored and stored."""
        return (self.name, *(self.rounds.also_yields if self.rounds else ()))

    @property
    def marks(self) -> list[int]:
        """The steps after which it is scored: evenly spaced, and ending with the last."""
        strides, count = -(-self.steps // self.stride), self.evaluations
        marks = {-(-strides * (i + 1) // count) * self.stride for i in range(count)}
        return sorted({min(self.steps, step) for step in marks})

    @property
    def curve_points(self) -> int:
        return min(CURVE_POINTS, self.steps)

    def feeders(self, model: int) -> tuple[np.ndarray, np.ndarray]:
        """The clients that a model trains on, and their weights."""
        span = slice(*self.weights.indptr[model : model + 2])
        return self.weights.indices[span], self.weights.data[span]


class Output(NamedTuple):
    """Each client's model number, and that model. Asking for one may overwrite the one before."""

    groups: np.ndarray
    model_of: Callable[[int], nn.Module]


class Work(Protocol):
    """Some of a job's models on one rank of their team. Every call is collective in the team."""

    job: Job
    clients: np.ndarray  # those that this rank scores

    @property
    def examples(self) -> int:
        """That this rank has trained on."""

    def step(self, step: int) -> None: ...

    def settle(self, done: int) -> np.ndarray:
        """Raise Diverged if need be. Returns what this rank has since added to the loss curve."""

    def outputs(self) -> list[Output]:
        """One for each of the job's `outputs`."""

    def snapshots(self) -> Iterator[tuple[int, State]]:
        """All that is needed to go on, by number. Each comes from one rank of the team."""

    def restore(self, snapshots: Mapping[int, State]) -> None: ...

    def model_bytes(self) -> int:
        """Of this rank's parameters, gradients and optimiser state."""
