"""IFCA (Ghosh et al., 2020): K shared models; a client trains the one that fits it best."""

import numpy as np
import torch

from aclmpi.config import Config
from aclmpi.engine.jobs import Output
from aclmpi.engine.rounds.local import LocalObjective, Phase
from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.methods.baselines import centralized
from aclmpi.methods.method import Method, Needs
from aclmpi.models.inference import in_batches
from aclmpi.planning.grouping.modularity import numbered

SEEDING_STEPS = 50


class Ifca(RoundMethod):
    choices: np.ndarray  # each client's model, where this rank has last worked it out

    @classmethod
    def shared_models(cls, config: Config) -> int:
        return int(config.plan.groups)

    @classmethod
    def scored_examples(cls, config: Config, sizes: np.ndarray) -> float:
        return cls.shared_models(config) * sizes.sum()

    def begin(self, number: int, drawn: np.ndarray, mine: list[int]) -> LocalObjective:
        if number == 0:
            self.seed_models()
        self._choose(np.array(mine, np.int64))
        return super().begin(number, drawn, mine)

    def slot(self, client: int) -> int:
        return int(self.choices[client])

    def outputs(self) -> list[Output]:
        self._choose(self.clients)
        groups = numbered(self.team.world.sum(self.choices.copy()))
        return [Output(groups, lambda client: self.loaded(client, self.start(client)))]

    def seed_models(self) -> None:
        """Start each model on the client that the earlier ones serve worst; first, the largest.

        From random weights, one model often wins every client and the rest are never trained.
        """
        trainer, best, client = (
            self.trainers[0],
            np.full(len(self.sizes), np.inf),
            int(self.sizes.argmax()),
        )
        for k, model in enumerate(self.shared):
            model.zero_()
            if client in self.clients:
                batches = -(-self.sizes[client] // self.config.batch)
                trainer.load(trainer.initial)
                objective = LocalObjective([Phase(-(-SEEDING_STEPS // batches))])
                trainer.train([client], objective, self.job.steps + k)
                model.copy_(trainer.vector())
            self.team.reducer.sum(model)
            losses = np.zeros(len(best))
            losses[self.clients] = self._mean_losses(model, self.clients)
            best = np.minimum(best, self.team.world.sum(losses))
            best[client] = -np.inf
            client = int(best.argmax())

    def _choose(self, clients: np.ndarray) -> None:
        self.choices = np.zeros(len(self.sizes), np.int64)
        self.choices[clients] = np.argmin([self._mean_losses(m, clients) for m in self.shared], 0)

    def _mean_losses(self, vector: torch.Tensor, clients: np.ndarray) -> np.ndarray:
        """Of a model, on each client's training examples."""
        if not len(clients):
            return np.zeros(0)
        data, sizes, model = self.data, self.sizes[clients], self.trainers[0].load(vector)

        def losses(part: torch.Tensor) -> torch.Tensor:
            return data.losses(model(data.inputs(data.train, part)), part, self.job.label_prior)

        rows = data.on_device(data.train.rows(clients, sizes))
        each = in_batches(model, rows, data.train.x[0].numel(), losses)
        return np.add.reduceat(each.double().cpu().numpy(), np.cumsum(sizes) - sizes) / sizes


METHOD = Method(
    centralized,
    Ifca,
    lambda _: Needs(groups=True),
    averages_weights=True,
    groups_from_training=True,
)
