"""How the ranks of a team divide a batch between them."""

from dataclasses import dataclass, replace

import numpy as np

from aclmpi.config import TrainConfig
from aclmpi.engine.jobs import Job
from aclmpi.engine.stepwise.drawing import exact_batch, feeders_at


@dataclass(frozen=True, kw_only=True)
class BatchPart:
    """One rank's part of a model's batches."""

    clients: np.ndarray  # those that can be in it
    weight: float  # of its examples together, on average


@dataclass(frozen=True)
class Teammate:
    """A rank's place in its team, which decides its part of a batch.

    With `holders`, the place of each client's rank, it takes the examples of its own clients.
    Otherwise it takes an equal run of the batch. A batch is in order of client, so it then needs
    only some of the clients.
    """

    place: int = 0
    team_size: int = 1
    holders: np.ndarray | None = None

    def takes(self, clients: np.ndarray) -> np.ndarray:
        """Return a mask of what is this rank's, of the examples or clients along the last axis."""
        if self.holders is not None:
            return self.holders[clients] == self.place
        taken = np.zeros(clients.shape, bool)
        taken[..., self._run_of(clients.shape[-1])] = True
        return taken

    def part(self, job: Job, model: int, config: TrainConfig) -> BatchPart:
        """Return this rank's part of a model's batches."""
        feeders, alpha = job.feeders(model)
        if config.gradient == "exact":
            clients, weights = exact_batch(feeders, alpha, config.batch)
            taken = self.takes(clients)
            return BatchPart(clients=np.unique(clients[taken]), weight=weights[taken].sum())
        if self.holders is not None:
            taken = self.takes(feeders)
            return BatchPart(clients=feeders[taken], weight=alpha[taken].sum())
        run = self._run_of(config.batch)
        first, last = feeders_at(alpha, np.array([run.start, run.stop]) / config.batch)
        weight = (run.stop - run.start) / config.batch
        return BatchPart(clients=feeders[first : last + 1], weight=weight)

    def answers_for(self, job: Job, model: int, config: TrainConfig) -> np.ndarray:
        """Return the clients of this rank's part that no rank before it has."""
        clients = np.unique(self.part(job, model, config).clients)
        for place in range(self.place):
            earlier = replace(self, place=place).part(job, model, config)
            clients = np.setdiff1d(clients, earlier.clients)
        return clients

    def _run_of(self, length: int) -> slice:
        start = self.place * length // self.team_size
        stop = (self.place + 1) * length // self.team_size
        return slice(start, stop)
