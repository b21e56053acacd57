"""Homogeneous FedHeNN (Makhija et al., 2022): FedAvg, aligned with the global representation."""

import numpy as np

from aclmpi.config import Config
from aclmpi.engine.jobs import Output
from aclmpi.engine.rounds.local import LocalObjective
from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.methods.alignment import Alignment, check_representation
from aclmpi.methods.baselines import local
from aclmpi.methods.method import Method


class FedHenn(RoundMethod):
    """`fedhenn` scores each client's latest local model, and `fedhenn-global` their mean."""

    also_yields = ("fedhenn-global",)
    stacks = False
    keeps_models = True

    @classmethod
    def scored_examples(cls, config: Config, sizes: np.ndarray) -> float:
        return config.fed.alignment.size * (config.fed.alignment.eta > 0)

    def begin(self, number: int, drawn: np.ndarray, mine: list[int]) -> LocalObjective:
        objective = super().begin(number, drawn, mine)
        if self.config.alignment.eta == 0:
            return objective
        alignment = Alignment(self, number)
        target = alignment.represent(self.trainers[0].load(self.shared[0]), 0)
        return objective._replace(penalty=alignment.penalty(lambda _: ([target], [1.0])))

    def outputs(self) -> list[Output]:
        own = Output(
            np.arange(len(self.sizes)),
            lambda c: self.loaded(c, self.personal.get(c, self.shared[0])),
        )
        return [own, *super().outputs()]


METHOD = Method(
    local,
    FedHenn,
    check_model=check_representation,
    averages_weights=True,
    joinable=FedHenn.also_yields,
    reads=("fed.alignment",),
)
