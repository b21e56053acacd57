"""Heterogeneous FedHeNN: each client has its own architecture, and only representations travel."""

import numpy as np
from torch import Tensor

from aclmpi.algorithms import baselines
from aclmpi.algorithms.alignment import Alignment
from aclmpi.algorithms.personalized import personalized
from aclmpi.algorithms.plan import Plan
from aclmpi.algorithms.survey import Survey
from aclmpi.training.crew import Lesson
from aclmpi.training.rounds import Output, RoundMethod


def plan(survey: Survey) -> Plan:
    """With `partners`, the plan's weights are α*, by which each client weighs the others."""
    return personalized(survey) if survey.config.fed.alignment.partners else baselines.local(survey)


class FedHennHetero(RoundMethod):
    shared_count = 0
    stacks = False

    def begin(self, number: int, drawn: np.ndarray) -> Lesson:
        """The target is made by this round's clients alone, from their models as they are now."""
        lesson, bench = super().begin(number, drawn), self.bench
        if self.config.alignment.eta == 0:
            return lesson
        alignment, mine = Alignment(bench, number), self.here(drawn)
        own = {
            c: alignment.represent(self.crew(c).load(self.start(c)), c).cpu().numpy() for c in mine
        }
        found = {
            c: bench.on_device(z) for part in bench.world.allgather(own) for c, z in part.items()
        }
        targets = {}
        for client in mine:
            weights = bench.federation.sizes[drawn]
            if self.config.alignment.partners:
                weights = self.job.weights[[client]].toarray()[0, drawn]
            shares = weights[weights > 0] / weights.sum()
            targets[client] = [found[other] for other in drawn[weights > 0]], shares.tolist()
        return lesson._replace(penalty=alignment.penalty(targets.__getitem__))

    def start(self, client: int) -> Tensor:
        return self.personal.get(client, self.crew(client).initial)

    def keep(self, client: int, vector: Tensor) -> None:
        self.personal[client] = vector.clone()

    def outputs(self) -> list[Output]:
        return [Output(np.arange(len(self.job.groups)), self.start)]
