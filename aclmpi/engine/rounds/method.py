"""A round method: what a client does, what the server does, and the state of each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn

from aclmpi.config.federated import FedConfig
from aclmpi.engine.rounds.objective import LocalObjective, Phase
from aclmpi.models.state import State

if TYPE_CHECKING:
    from aclmpi.engine.rounds.client import Client, Cohort
    from aclmpi.engine.rounds.round import Round


class RoundMethod:
    """FedAvg, with a hook for each thing that another method changes.

    A method knows nothing of ranks, schedules or checkpoints. Whatever must last from round to
    round goes in `client.state` or the server's `state`, which the engine moves and stores, and
    never in the method itself. Every rank runs the server's hooks, which must give the same on all.

    Where `client_update` or `server_update` is not overridden, the engine has the same effect by
    a faster way: it trains clients side by side, and works on flat weight vectors.
    """

    global_models = 1  # that the server has
    global_output: str | None = None  # a further output, in which all clients use the global model
    side_by_side = True  # whether clients may train as one stack, which a penalty rules out
    keeps_models = False  # whether each client keeps the model that it last trained

    # The server

    def begin_round(self, round: Round) -> LocalObjective:
        """Return what `client.train()` does in this round."""
        return LocalObjective(phases=[Phase(epochs=round.config.epochs)])

    def server_update(self, model: nn.Module, mean: State, state: State) -> State | None:
        """Change the global `model`, and return the message for the next round's clients.

        `mean` is that of what the round's clients returned, weighted by their sizes. `state` is
        the server's, and lasts from round to round.
        """
        model.load_state_dict(mean)
        return None

    # A client

    def own_parameters(self, model: nn.Module) -> list[int]:
        """Return the places of the parameters that each client keeps, and never sends."""
        return []

    def choose_models(self, global_weights: Tensor, cohort: Cohort) -> np.ndarray:
        """Return the global model that each client of a cohort trains, and is scored with."""
        return np.zeros(len(cohort), np.int64)

    def client_update(
        self, model: nn.Module, client: Client, message: State | None
    ) -> Mapping[str, Tensor]:
        """Train a client's copy of the global model, and return what the server is to average.

        The result may have further tensors beside the model's, with the same names for all
        clients. `message` is what `server_update` last returned.
        """
        client.train()
        return model.state_dict()

    def client_model(self, model: nn.Module, client: Client) -> nn.Module:
        """Return the module by which a client is scored and served, given a copy of its model."""
        return model

    # For estimates of its cost

    def epochs_a_round(self, config: FedConfig) -> int:
        """Return the number of epochs that a client trains for, in all phases of a round."""
        return config.epochs

    def forward_examples(self, config: FedConfig, sizes: np.ndarray) -> float:
        """Return how many examples a round passes forward beside training, for such clients."""
        return 0


def overrides(method: RoundMethod, hook: str) -> bool:
    """Return whether a method has a version of its own of the hook of this name."""
    return getattr(type(method), hook) is not getattr(RoundMethod, hook)
