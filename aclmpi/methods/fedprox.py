"""FedProx (Li et al., 2020): FedAvg, with μ/2 ‖w − w_global‖² added to each client's loss."""

import numpy as np

from aclmpi.engine.rounds.local import LocalObjective
from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.methods.baselines import centralized
from aclmpi.methods.method import Method


class FedProx(RoundMethod):
    def begin(self, number: int, drawn: np.ndarray, mine: list[int]) -> LocalObjective:
        objective = super().begin(number, drawn, mine)
        return objective._replace(proximal=(self.config.mu, self.shared[0]))


METHOD = Method(
    centralized, FedProx, averages_weights=True, joinable=True, private="client", reads=("fed.mu",)
)
