"""FedRep (Collins et al., 2021): a shared body, and a head that each client keeps."""

import numpy as np
from torch import nn

from aclmpi.config import Config
from aclmpi.engine.rounds.local import LocalObjective, Phase
from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.methods.baselines import local
from aclmpi.methods.method import Method
from aclmpi.models.layers import head_places


class FedRep(RoundMethod):
    @classmethod
    def own_places(cls, template: nn.Module) -> list[int]:
        return head_places(template)

    @classmethod
    def epochs(cls, config: Config) -> int:
        return config.fed.epochs + config.fed.body_epochs

    def begin(self, number: int, drawn: np.ndarray, mine: list[int]) -> LocalObjective:
        head = Phase(self.config.epochs, self.scopes.own)
        return LocalObjective([head, Phase(self.config.body_epochs, self.scopes.shared)])


METHOD = Method(
    local,
    FedRep,
    check_model=lambda model, *_: head_places(model),
    averages_weights=True,
    reads=("fed.body_epochs",),
)
