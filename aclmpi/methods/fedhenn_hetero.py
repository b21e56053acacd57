"""Heterogeneous FedHeNN: each client has its own architecture, and no weights are shared."""

import numpy as np
from torch import Tensor

from aclmpi.config import Config
from aclmpi.engine.rounds.local import LocalObjective
from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.methods import baselines, personalized
from aclmpi.methods.alignment import Alignment, check_representation
from aclmpi.methods.method import Method, Needs
from aclmpi.planning.plan import Plan
from aclmpi.planning.statistics.clients import ClientStatistics


def plan(statistics: ClientStatistics) -> Plan:
    """With `partners`, the plan's weights are α*, by which each client weighs the others."""
    partners = statistics.config.fed.alignment.partners
    return (personalized.personalized if partners else baselines.local)(statistics)


def needs(config: Config) -> Needs:
    return personalized.METHOD.needs(config) if config.fed.alignment.partners else Needs()


class FedHennHetero(RoundMethod):
    stacks = False
    keeps_models = True

    @classmethod
    def shared_models(cls, config: Config) -> int:
        return 0

    @classmethod
    def scored_examples(cls, config: Config, sizes: np.ndarray) -> float:
        return len(sizes) * config.fed.alignment.size * (config.fed.alignment.eta > 0)

    def begin(self, number: int, drawn: np.ndarray, mine: list[int]) -> LocalObjective:
        """The target is made by this round's clients alone, from their models as they are now."""
        objective = super().begin(number, drawn, mine)
        if self.config.alignment.eta == 0:
            return objective
        alignment = Alignment(self, number)
        own = {c: alignment.represent(self.loaded(c, self.start(c)), c).cpu().numpy() for c in mine}
        parts = self.team.world.allgather(own)
        found = {c: self.data.on_device(z) for part in parts for c, z in part.items()}
        targets = {}
        for client in mine:
            weights = self.sizes[drawn]
            if self.config.alignment.partners:
                weights = self.job.weights[[client]].toarray()[0, drawn]
            shares = weights[weights > 0] / weights.sum()
            targets[client] = [found[other] for other in drawn[weights > 0]], shares.tolist()
        return objective._replace(penalty=alignment.penalty(targets.__getitem__))

    def start(self, client: int) -> Tensor:
        return self.personal.get(client, self.trainer(client).initial)


METHOD = Method(plan, FedHennHetero, needs, check_representation, reads=("fed.alignment",))
