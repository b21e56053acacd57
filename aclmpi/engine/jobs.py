"""What is to be trained, and what the loop asks of whoever trains it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array
from torch import nn

from aclmpi.config import TrainConfig
from aclmpi.data.partitioning.folds import Held
from aclmpi.errors import InputError
from aclmpi.models.state import State

if TYPE_CHECKING:
    from aclmpi.engine.rounds.work import RoundMethod

CURVE_POINTS = 100
# The number under which a round-based job is scheduled, and its shared models are checkpointed.
SHARED = -1


class Diverged(InputError):
    """A model is no longer finite. Every rank of its team raises this at the same step."""


class Members(NamedTuple):
    """Marks a job whose models no client uses as they are: they become parts of an ensemble."""

    architecture: int  # its place among the run's templates
    settings: dict[str, Any]  # in place of those of the config's `train`
    begin: Callable[[nn.Module, int], None]  # makes a copy of the template the member of a number


@dataclass(frozen=True)
class Job:
    """One method's training. A round-based job counts rounds as its steps."""

    name: str
    groups: np.ndarray  # each client's model
    weights: csr_array  # (models, clients); rows sum to 1
    steps: int
    lr: float
    label_prior: bool = False
    base: str | None = None  # the job whose model of their architecture these start from
    rounds: "type[RoundMethod] | None" = None
    stride: int = 1  # steps between the points at which a team holds the same models
    evaluations: int = 1
    held: tuple[Held, ...] = ((),)  # the folds that the models do not train on, by turns
    patience: int = 0
    members: Members | None = None

    @cached_property
    def users(self) -> list[np.ndarray]:
        """By model, the clients that are scored with it."""
        if self.members:
            return [np.zeros(0, np.int64)] * self.weights.shape[0]
        ends = np.bincount(self.groups).cumsum()[:-1]
        return np.split(np.argsort(self.groups, kind="stable"), ends)

    def served(self, models: Sequence[int]) -> np.ndarray:
        """Each model's weight in the job's curves. Over all models, they sum to 1."""
        if self.rounds or self.members:
            return np.full(len(models), 1 if self.rounds else 1 / len(self.users))
        return np.array([len(self.users[model]) for model in models]) / len(self.groups)

    def architecture(self, model: int, of_client: np.ndarray) -> int:
        return self.members.architecture if self.members else int(of_client[self.users[model][0]])

    def held_by(self, model: int) -> Held:
        return self.held[model % len(self.held)]

    def settings(self, config: TrainConfig) -> TrainConfig:
        return config.model_copy(update=self.members.settings) if self.members else config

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

    @property
    def curve_ends(self) -> np.ndarray:
        """From 0: the steps after which each point of the loss curve is complete."""
        return -(-np.arange(self.curve_points + 1) * self.steps // self.curve_points)

    def feeders(self, model: int) -> tuple[np.ndarray, np.ndarray]:
        """The clients that a model trains on, and their weights."""
        span = slice(*self.weights.indptr[model : model + 2])
        return self.weights.indices[span], self.weights.data[span]


class Output(NamedTuple):
    """Each client's model number, and that model. Asking for one may overwrite the one before."""

    groups: np.ndarray
    model_of: Callable[[int], nn.Module]
    unused: Mapping[int, nn.Module] = {}  # models of no client, which this rank is to store
    errors: np.ndarray | None = None  # every client's histogram, if none is held out to give one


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
