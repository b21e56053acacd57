"""Which ranks train which models, and when."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aclmpi.distributed.teams import Ranks


class Assignment(NamedTuple):
    """Steps `first` to `last` of some models that step together."""

    job: str
    models: tuple[int, ...]
    ranks: Ranks
    first: int
    last: int
    pinned: bool = False  # whether each client stays on the rank that loaded it
    successor: int | None = None  # the rank that goes on from `last`


class Choice(NamedTuple):
    """The part of a job's schedule that shows in its models, through the order of sums."""

    ranks: int = 1  # for each model
    stacks: int = 1  # its models step in at least so many separate stacks
    pinned: bool = False


class Stage(NamedTuple):
    """Its teams of several ranks are disjoint. All ranks meet at its end."""

    assignments: list[Assignment]  # in each rank's order

    @property
    def teams(self) -> list[Ranks]:
        return sorted({a.ranks for a in self.assignments if len(a.ranks) > 1})

    def of(self, rank: int) -> list[Assignment]:
        return [assignment for assignment in self.assignments if rank in assignment.ranks]

    def ends(self, ranks: int, duration: Callable[[Assignment], float]) -> np.ndarray:
        """When each rank is through. A model's earlier steps are listed before its later ones."""
        clock, handed = np.zeros(ranks), dict[tuple[str, tuple[int, ...]], float]()
        for assignment in self.assignments:
            team, key = list(assignment.ranks), (assignment.job, assignment.models)
            start = max(clock[team].max(), handed.get(key, 0.0))
            clock[team] = handed[key] = start + duration(assignment)
        return clock


@dataclass(frozen=True)
class Schedule:
    ranks: int
    stages: list[Stage]
    choices: dict[str, Choice]
    effort: dict[str, np.ndarray]  # for a round-based job, each client's relative time

    @property
    def assignments(self) -> list[Assignment]:
        return [assignment for stage in self.stages for assignment in stage.assignments]

    @property
    def busy_ranks(self) -> int:
        return len({rank for assignment in self.assignments for rank in assignment.ranks})

    def seconds(self, duration: Callable[[Assignment], float]) -> float:
        return float(sum(stage.ends(self.ranks, duration).max() for stage in self.stages))
