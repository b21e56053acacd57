"""The clients of a round method on one rank: their state, and the running of their hooks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config.federated import FedConfig
from aclmpi.data.partitioning.folds import Held
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.teams import Team
from aclmpi.engine.rounds.client import KEPT_WEIGHTS, Client, Cohort
from aclmpi.engine.rounds.local import LocalTraining
from aclmpi.engine.rounds.method import RoundMethod, overrides
from aclmpi.engine.rounds.objective import LocalObjective, Phase
from aclmpi.engine.rounds.sampling import Hosting
from aclmpi.engine.rounds.server import Server
from aclmpi.engine.trainer.passes import PassSettings
from aclmpi.models.scopes import Scopes
from aclmpi.models.state import State

CLIENT_STATE = Label("a client's own weights and state, for the rank that trains it", Content.MODEL)


@dataclass(frozen=True, kw_only=True)
class ClientUpdate:
    """What one client gives back in a round. The next client's training may overwrite it."""

    client: int
    model: int  # the global model that it started from
    loss: Tensor  # its mean training loss
    weights: Tensor  # a weight vector
    extras: State = field(default_factory=dict)  # what it returned beside the model's tensors


class HostedClients:
    """Runs a method's clients on one rank of a team.

    A client has an entry in `states` from the first round in which it keeps anything. Between
    rounds, that is at the client's home.

    With `isolated`, a client's update is the same to the bit whichever other clients there are.
    Its random streams then follow its name, and it trains alone, since the rounding in a stack
    depends on the sizes of the others in it.
    """

    def __init__(
        self,
        method: RoundMethod,
        settings: PassSettings,
        config: FedConfig,
        *,
        hosting: Hosting,
        team: Team,
        held: Held,
        isolated: bool,
    ) -> None:
        self.method = method
        self.settings = settings
        self.config = config
        self.hosting = hosting
        self.team = team
        self.sizes = hosting.sizes
        self.at_home = np.flatnonzero(hosting.homes == team.world.rank)
        self.states: dict[int, State] = {}
        self.has_own_update = overrides(method, "client_update")

        architectures = settings.architectures
        side_by_side = method.side_by_side and not self.has_own_update and not isolated
        self.by_architecture = [
            LocalTraining(
                architecture,
                settings,
                config,
                sizes=self.sizes,
                held=held,
                side_by_side=side_by_side,
                keyed_by_name=isolated,
            )
            for architecture in range(len(architectures.configs))
        ]
        template = architectures.templates[0]
        own_columns = Scopes(template).columns(method.own_parameters(template))
        self.own_columns = settings.data.on_device(own_columns)  # of a weight vector
        self._keeps_a_part = len(own_columns) > 0

    @property
    def examples(self) -> int:
        """The number of examples that this rank has trained on."""
        return sum(local.examples for local in self.by_architecture)

    @property
    def may_have_state(self) -> bool:
        """Whether a client can keep anything from one round to the next."""
        return self._keeps_a_part or self.method.keeps_models or self.has_own_update

    @property
    def have_own_models(self) -> bool:
        """Whether each client is scored with a model of its own."""
        has_no_global_model = self.method.global_models == 0
        return self._keeps_a_part or has_no_global_model or overrides(self.method, "client_model")

    def local_training(self, client: int) -> LocalTraining:
        """Return the local training of a client's architecture."""
        return self.by_architecture[self.settings.architectures.of_client[client]]

    def cohort(self, clients: np.ndarray) -> Cohort:
        """Return some clients that this rank holds, as a method may question them."""
        return Cohort(clients, self.sizes[clients], self.by_architecture[0])

    def choose_models(self, clients: np.ndarray, server: Server) -> dict[int, int]:
        """Return the global model that each of some clients, which this rank holds, picks."""
        chosen = self.method.choose_models(server.weights, self.cohort(clients))
        return dict(zip(clients.tolist(), chosen.tolist(), strict=True))

    def load_start(self, client: int, model: int, server: Server, index: int = 0) -> nn.Module:
        """Return working model `index`, with the weights that a client starts from.

        Those are global `model`'s, with the client's own parameters in place. If the method has
        no global model, they are the client's last.
        """
        working = self.local_training(client).models
        kept = self.states.get(client, {}).get(KEPT_WEIGHTS)
        if self.method.global_models == 0:
            return working.load(working.initial if kept is None else kept, index)
        weights = server.weights[model]
        if self._keeps_a_part:
            own = working.initial[self.own_columns] if kept is None else kept
            weights = weights.index_copy(0, self.own_columns, own)
        return working.load(weights, index)

    def served_model(self, client: int, model: int, server: Server, rounds: int) -> nn.Module:
        """Return the module that a client at home is scored with. The next call overwrites it."""
        objective = LocalObjective(phases=[Phase(epochs=self.config.epochs)])
        handle = self._handle(client, self.states.get(client, {}), objective, rounds)
        return self.method.client_model(self.load_start(client, model, server), handle)

    def train(
        self,
        clients: Sequence[int],
        models: Mapping[int, int],
        objective: LocalObjective,
        server: Server,
        number: int,
    ) -> Iterator[ClientUpdate]:
        """Yield the updates of `clients` in round `number`. `models` has each one's choice."""
        largest_first = sorted(clients, key=lambda client: -self.sizes[client])
        for local in self.by_architecture:
            alike = [client for client in largest_first if self.local_training(client) is local]
            for first in range(0, len(alike), len(local.models)):
                together = alike[first : first + len(local.models)]
                for index, client in enumerate(together):
                    self.load_start(client, models[client], server, index)
                if self.has_own_update:
                    (client,) = together
                    yield self._call_client_update(
                        client, models[client], objective, server, number
                    )
                else:
                    yield from self._train_together(together, models, objective, number)

    def move(self, clients: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
        """Send the clients' states from one place in the team to another. All must call it."""
        if not self.may_have_state or (sources == targets).all():
            return
        leaving: list[dict[int, dict[str, np.ndarray]]] = [{} for _ in range(self.team.world.size)]
        for client, source, target in zip(clients.tolist(), sources, targets, strict=True):
            if source != target and client in self.states:
                leaving[target][client] = _as_arrays(self.states.pop(client))
        for arrived in self.team.world.aggregator.exchange(CLIENT_STATE, leaving):
            for client, arrays in arrived.items():
                self.states[client] = _as_tensors(arrays, self.settings.data.device)

    def _train_together(
        self, clients: list[int], models: Mapping[int, int], objective: LocalObjective, number: int
    ) -> Iterator[ClientUpdate]:
        """Do what `RoundMethod.client_update` does, for clients whose models are loaded."""
        local = self.local_training(clients[0])
        losses = local.train(clients, local.start_streams(clients, number), objective)
        for index, client in enumerate(clients):
            weights = local.models.vector(index)
            self._keep_own_weights(client, weights)
            yield ClientUpdate(
                client=client, model=models[client], loss=losses[index], weights=weights
            )

    def _call_client_update(
        self, client: int, model: int, objective: LocalObjective, server: Server, number: int
    ) -> ClientUpdate:
        """Run a method's own `client_update`, for a client whose model is loaded."""
        working = self.local_training(client).models
        handle = self._handle(client, self.states.get(client, {}), objective, number)
        returned = self.method.client_update(working.first, handle, server.message)
        working.first.zero_grad()  # the next client must not find this one's gradients
        if handle.state:
            # Copies, since the state may have views of the model that the next client is given.
            self.states[client] = {name: t.detach().clone() for name, t in handle.state.items()}
        self._keep_own_weights(client, working.vector())
        extras = working.take_state(returned)
        return ClientUpdate(
            client=client,
            model=model,
            loss=handle.mean_loss(),
            weights=working.vector(),
            extras=extras,
        )

    def _keep_own_weights(self, client: int, weights: Tensor) -> None:
        if self.method.keeps_models:
            self.states.setdefault(client, {})[KEPT_WEIGHTS] = weights.clone()
        elif self._keeps_a_part:
            self.states.setdefault(client, {})[KEPT_WEIGHTS] = weights[self.own_columns]

    def _handle(self, client: int, state: State, objective: LocalObjective, number: int) -> Client:
        return Client(
            client,
            self.local_training(client),
            size=int(self.sizes[client]),
            state=state,
            objective=objective,
            round_number=number,
        )


def _as_arrays(state: State) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy() for name, tensor in state.items()}


def _as_tensors(arrays: dict[str, np.ndarray], device: torch.device) -> State:
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}
