"""IFCA (Ghosh et al., 2020): K shared models; a client trains the one that fits it best."""

import numpy as np
import torch

from aclmpi.collaboration.modularity import numbered
from aclmpi.training.bench import Bench
from aclmpi.training.crew import Lesson, Phase
from aclmpi.training.evaluation import in_batches
from aclmpi.training.rounds import Output, RoundMethod
from aclmpi.training.wave import Job

SEEDING_STEPS = 50


class Ifca(RoundMethod):
    def __init__(self, bench: Bench, job: Job) -> None:
        self.shared_count = int(bench.config.plan.groups)
        super().__init__(bench, job)
        self.choices = np.zeros(len(job.groups), np.int64)

    def begin(self, number: int, drawn: np.ndarray) -> Lesson:
        if number == 0:
            self.seed_models()
        self._choose(drawn)
        return super().begin(number, drawn)

    def slot(self, client: int) -> int:
        return int(self.choices[client])

    def outputs(self) -> list[Output]:
        self.choices[:] = 0
        self._choose(np.arange(len(self.choices)))
        return [Output(numbered(self.bench.world.sum(self.choices.copy())), self.start)]

    def seed_models(self) -> None:
        """Start each model on the client that the earlier ones serve worst; first, the largest.

        From random weights, one model often wins every client and the rest are never trained.
        """
        federation, world, crew = self.bench.federation, self.bench.world, self.crews[0]
        best, client = np.full(len(self.choices), np.inf), int(federation.sizes.argmax())
        for k in range(self.shared_count):
            self.shared[k] = 0
            if federation.owners[client] == world.rank:
                batches = -(-federation.sizes[client] // self.config.batch)
                crew.load(crew.initial)
                crew.train(
                    [client], Lesson([Phase(-(-SEEDING_STEPS // batches))]), self.job.steps + k
                )
                self.shared[k] = crew.vector()
            self.bench.reducer.sum(self.shared[k])
            losses = np.zeros(len(best))
            losses[federation.mine] = self._losses(k, federation.mine.tolist())
            best = np.minimum(best, world.sum(losses))
            best[client] = -np.inf
            client = int(best.argmax())

    def _choose(self, clients: np.ndarray) -> None:
        mine = self.here(clients)
        self.choices[mine] = np.argmin([self._losses(k, mine) for k in range(self.shared_count)], 0)

    def _losses(self, k: int, clients: list[int]) -> np.ndarray:
        """Model k's mean loss on each client's training examples."""
        if not clients:
            return np.zeros(0)
        bench, sizes = self.bench, self.bench.federation.sizes[clients]
        model, starts = self.crews[0].load(self.shared[k]), np.cumsum(sizes) - sizes
        rows = bench.on_device(
            np.arange(sizes.sum()) + np.repeat(bench.first_row[clients] - starts, sizes)
        )

        def losses(part: torch.Tensor) -> torch.Tensor:
            return bench.losses(model(bench.inputs(bench.train, part)), part, self.job.label_prior)

        each = in_batches(model, rows, bench.train.x[0].numel(), losses)
        return np.add.reduceat(each.double().cpu().numpy(), starts) / sizes
