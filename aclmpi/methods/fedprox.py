"""FedProx (Li et al., 2020): FedAvg, with μ/2 ‖w − w_global‖² added to each client's loss."""

from dataclasses import replace

from aclmpi.engine.rounds.method import RoundMethod
from aclmpi.engine.rounds.objective import LocalObjective
from aclmpi.engine.rounds.round import Round
from aclmpi.engine.trainer.penalties import Proximal
from aclmpi.methods.baselines import centralized
from aclmpi.methods.method import Method
from aclmpi.methods.training import InRounds


class FedProx(RoundMethod):
    """Each client is pulled towards the global model, as strongly as `fed.mu` says."""

    def begin_round(self, round: Round) -> LocalObjective:
        proximal = Proximal(strength=round.config.mu, anchor=round.global_weights[0])
        return replace(super().begin_round(round), proximal=proximal)


METHOD = Method(
    centralized,
    training=InRounds(FedProx),
    averages_weights=True,
    joinable=True,
    private="client",
    reads=("fed.mu",),
)
