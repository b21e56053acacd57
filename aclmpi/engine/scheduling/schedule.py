"""A schedule: which ranks train which models, and when."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aclmpi.distributed.teams import Ranks


class Assignment(NamedTuple):
    """Steps `first` to `last` of some models that step together on one team."""

    job: str
    models: tuple[int, ...]
    ranks: Ranks
    first: int
    last: int
    pinned: bool = False  # whether each client stays on the rank that loaded it
    successor: int | None = None  # the rank that goes on from `last`

    @property
    def steps(self) -> int:
        return self.last - self.first

    @property
    def team_size(self) -> int:
        return len(self.ranks)


# Gives the seconds that an assignment takes.
Duration = Callable[[Assignment], float]


class Choice(NamedTuple):
    """The part of a job's schedule that shows in its models, through the order of sums.

    A checkpoint stores it as a list, so its fields keep their order.
    """

    ranks: int = 1  # for each model
    stacks: int = 1  # its models step in at least so many separate stacks
    pinned: bool = False


@dataclass(frozen=True)
class Stage:
    """Assignments whose teams of several ranks are disjoint. All ranks meet at its end."""

    assignments: list[Assignment]  # in the order in which each rank takes them

    @property
    def teams(self) -> list[Ranks]:
        """The teams of more than one rank."""
        return sorted({each.ranks for each in self.assignments if each.team_size > 1})

    def of(self, rank: int) -> list[Assignment]:
        """Return the assignments that a rank takes part in."""
        return [assignment for assignment in self.assignments if rank in assignment.ranks]

    def ends(self, ranks: int, duration: Duration) -> np.ndarray:
        """Return the time at which each rank is through.

        A model's earlier steps must be listed before its later ones, which wait for them.
        """
        clocks = np.zeros(ranks)
        ready_at: dict[tuple[str, tuple[int, ...]], float] = {}
        for assignment in self.assignments:
            team = list(assignment.ranks)
            models = (assignment.job, assignment.models)
            start = max(clocks[team].max(), ready_at.get(models, 0.0))
            end = start + duration(assignment)
            clocks[team] = end
            ready_at[models] = end
        return clocks


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The stages of a run's training, and the choices that led to them."""

    ranks: int
    stages: list[Stage]
    choices: dict[str, Choice]  # by job
    effort: dict[str, np.ndarray]  # by job, each client's relative time in a step

    @property
    def assignments(self) -> list[Assignment]:
        return [assignment for stage in self.stages for assignment in stage.assignments]

    @property
    def busy_ranks(self) -> int:
        """The number of ranks that have any work."""
        return len({rank for assignment in self.assignments for rank in assignment.ranks})

    def seconds(self, duration: Duration) -> float:
        """Return the time from the start of the first stage to the end of the last."""
        return total_seconds(self.stages, self.ranks, duration)


def total_seconds(stages: list[Stage], ranks: int, duration: Duration) -> float:
    """Return the time that the stages take, one after another."""
    return float(sum(stage.ends(ranks, duration).max() for stage in stages))
