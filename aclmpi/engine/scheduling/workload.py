"""What a schedule must cover: the jobs, and where their clients are."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from aclmpi.config import Config
from aclmpi.data.federation import Federation
from aclmpi.distributed.placement import place
from aclmpi.distributed.teams import Ranks
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.jobs import Job
from aclmpi.engine.kind import WorkKind
from aclmpi.engine.scheduling.schedule import Assignment, Choice, Schedule


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A run's jobs, and its clients' sizes and ranks. It is alike on all, and holds no example."""

    jobs: dict[str, Job]
    config: Config
    architectures: Architectures
    sizes: np.ndarray  # each client's training examples
    test_sizes: np.ndarray
    example_bytes: int
    movable: np.ndarray  # for each client, whether every rank can read it
    owners: np.ndarray  # the rank that loaded each client
    ranks: int
    held_bytes: float = math.inf  # the most of its inputs that this rank keeps in memory

    @classmethod
    def of(
        cls,
        jobs: list[Job],
        config: Config,
        architectures: Architectures,
        federation: Federation,
        *,
        ranks: int,
    ) -> "Workload":
        """Return the workload of some jobs over a federation that `ranks` ranks have loaded."""
        return cls(
            jobs={job.name: job for job in jobs},
            config=config,
            architectures=architectures,
            sizes=federation.sizes,
            test_sizes=federation.test_sizes,
            example_bytes=federation.example_bytes,
            movable=federation.movable,
            owners=federation.owners,
            ranks=ranks,
            held_bytes=federation.held_bytes,
        )

    def on_ranks(self, ranks: int) -> "Workload":
        """Return the workload as it would be on another number of ranks."""
        if ranks == self.ranks:
            return self
        return replace(self, ranks=ranks, owners=place(self.sizes, ranks))

    @property
    def has_choices(self) -> bool:
        """Whether there is more than one way to schedule it, so that costs must be measured."""
        return self.ranks > 1 and bool(self.movable.any())

    def config_of(self, job: str) -> Config:
        """Return the config that the job of this name trains by, with its method's own settings."""
        return self._configs[job]

    @cached_property
    def _configs(self) -> dict[str, Config]:
        own = {name: self.config.for_method(name) for name in self.config.methods}
        return {name: own.get(job.method, self.config) for name, job in self.jobs.items()}

    def kind_of(self, assignment: Assignment) -> WorkKind:
        """Return the kind of work of an assignment's job."""
        return self.jobs[assignment.job].kind

    def pinned_team(self, job: Job, model: int, choice: Choice) -> Ranks | None:
        """Return the ranks that must train a scheduled model, or None if any ranks may."""
        if self.ranks == 1:
            return None
        if choice.pinned or job.kind.stays_with_owners or not self._can_move(job, model):
            return job.kind.owning_ranks(job, model, self)
        return None

    def holders(self, assignment: Assignment) -> np.ndarray | None:
        """Return the place in a pinned team of each client's rank, or −1. None if not pinned."""
        if not assignment.pinned:
            return None
        places = np.full(self.ranks, -1)
        places[list(assignment.ranks)] = range(assignment.team_size)
        return places[self.owners]

    def borrowed(self, schedule: Schedule, job: str | None = None) -> np.ndarray:
        """Return a mask, (ranks, clients), of the clients that each rank reads beside its own.

        That is for all jobs, or for the one that is named.
        """
        needed = np.zeros((self.ranks, len(self.sizes)), bool)
        for assignment in schedule.assignments:
            if assignment.pinned or job not in (None, assignment.job):
                continue
            kind = self.kind_of(assignment)
            for team_place, rank in enumerate(assignment.ranks):
                needed[rank, kind.clients_read(self, assignment, team_place)] = True
        needed[self.owners, np.arange(len(self.sizes))] = False
        return needed

    def examples(self, mask: np.ndarray) -> np.ndarray:
        """Return the training and test examples of the clients in each row of a mask."""
        return mask @ (self.sizes + self.test_sizes)

    def _can_move(self, job: Job, model: int) -> bool:
        if self.movable.all():
            return True
        return bool(self.movable[job.kind.clients_involved(job, model)].all())
