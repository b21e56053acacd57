"""What a schedule must cover: the jobs, and where their clients are."""

from dataclasses import dataclass, replace

import numpy as np

from aclmpi.config import Config, TrainConfig
from aclmpi.data.federation import Federation
from aclmpi.distributed.placement import place
from aclmpi.distributed.teams import Ranks
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.jobs import Job
from aclmpi.engine.rounds.sampling import Hosting
from aclmpi.engine.scheduling.schedule import Assignment, Schedule
from aclmpi.engine.stepwise.batches import Member


@dataclass(frozen=True)
class Workload:
    """The same on every rank. It holds no example."""

    jobs: dict[str, Job]
    config: Config
    architectures: Architectures
    sizes: np.ndarray
    test_sizes: np.ndarray
    example_bytes: int
    movable: np.ndarray
    owners: np.ndarray
    ranks: int

    @classmethod
    def of(
        cls,
        jobs: list[Job],
        config: Config,
        architectures: Architectures,
        federation: Federation,
        ranks: int,
    ) -> "Workload":
        return cls(
            {job.name: job for job in jobs},
            config,
            architectures,
            federation.sizes,
            federation.test_sizes,
            federation.example_bytes,
            federation.movable,
            federation.owners,
            ranks,
        )

    def on(self, ranks: int) -> "Workload":
        """As it would be on another number of ranks."""
        if ranks == self.ranks:
            return self
        return replace(self, ranks=ranks, owners=place(self.sizes, ranks))

    def architecture(self, job: str, model: int) -> int:
        return self.jobs[job].architecture(model, self.architectures.of_client)

    def settings(self, job: str) -> TrainConfig:
        return self.jobs[job].settings(self.config.train)

    def involved(self, job: str, model: int) -> np.ndarray:
        """The clients that feed or use a model."""
        if self.jobs[job].rounds:
            return np.arange(len(self.sizes))
        return np.concatenate([self.jobs[job].feeders(model)[0], self.jobs[job].users[model]])

    def pinned_team(self, job: str, model: int) -> Ranks:
        if self.config.privacy:  # all ranks keep the ledger, and rank 0 writes it
            return tuple(range(self.ranks))
        return tuple(np.unique(self.owners[self.involved(job, model)]).tolist())

    def holders(self, assignment: Assignment) -> np.ndarray | None:
        """If the clients stay where they are, each one's place in the team, or −1."""
        if not assignment.pinned:
            return None
        places = np.full(self.ranks, -1)
        places[list(assignment.ranks)] = range(len(assignment.ranks))
        return places[self.owners]

    def hosting(self, assignment: Assignment, effort: np.ndarray) -> Hosting:
        return Hosting(self.sizes, len(assignment.ranks), self.holders(assignment), effort)

    def reads(self, assignment: Assignment, rank: int) -> np.ndarray:
        """The clients that `rank` needs for it, where they need not stay with their owners."""
        job, member = (
            self.jobs[assignment.job],
            Member(assignment.ranks.index(rank), len(assignment.ranks)),
        )
        if job.rounds:
            return np.arange(len(self.sizes))
        users = np.sort(np.concatenate([job.users[m] for m in assignment.models]))
        feeders = [
            member.part(job, model, self.settings(job.name)).clients for model in assignment.models
        ]
        return np.concatenate([users[member.takes(users)], *feeders])

    def borrowed(self, schedule: Schedule, job: str | None = None) -> np.ndarray:
        """(ranks, clients): which a rank reads beside its own, for all jobs or for one."""
        needed = np.zeros((self.ranks, len(self.sizes)), bool)
        for assignment in schedule.assignments:
            if not assignment.pinned and job in (None, assignment.job):
                for rank in assignment.ranks:
                    needed[rank, self.reads(assignment, rank)] = True
        needed[self.owners, np.arange(len(self.sizes))] = False
        return needed

    def examples(self, held: np.ndarray) -> np.ndarray:
        """Of each row of a mask over the clients."""
        return held @ (self.sizes + self.test_sizes)
