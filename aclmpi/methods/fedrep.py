"""FedRep (Collins et al., 2021): a shared body, and a head that each client keeps."""

from torch import nn

from aclmpi.config import ModelConfig
from aclmpi.config.federated import FedConfig
from aclmpi.engine.rounds.method import RoundMethod
from aclmpi.engine.rounds.objective import LocalObjective, Phase
from aclmpi.engine.rounds.round import Round
from aclmpi.methods.baselines import local
from aclmpi.methods.method import Method
from aclmpi.methods.training import InRounds
from aclmpi.models.scopes import Scopes, head_places


class FedRep(RoundMethod):
    """A client first trains its head on the fixed body, and then the body under that head."""

    def own_parameters(self, model: nn.Module) -> list[int]:
        return head_places(model)

    def begin_round(self, round: Round) -> LocalObjective:
        template = round.architectures.templates[0]
        scopes = Scopes(template, own=head_places(template))
        head = Phase(epochs=round.config.epochs, trained=scopes.own)
        body = Phase(epochs=round.config.body_epochs, trained=scopes.shared)
        return LocalObjective(phases=[head, body])

    def epochs_a_round(self, config: FedConfig) -> int:
        return config.epochs + config.body_epochs


def check_has_body(model: nn.Module, config: ModelConfig, shape: tuple[int, ...]) -> None:
    """Raise InputError if a model has nothing to share below its head."""
    head_places(model)


METHOD = Method(
    local,
    training=InRounds(FedRep),
    check_model=check_has_body,
    averages_weights=True,
    reads=("fed.body_epochs",),
)
