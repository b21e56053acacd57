"""The clients of a round method on one rank: their state, and the running of their hooks."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from aclmpi.config.federated import FedConfig
from aclmpi.data.partitioning.folds import Held
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.teams import Team
from aclmpi.engine.rounds.client import Client, OwnExamples
from aclmpi.engine.rounds.cohort import Cohort
from aclmpi.engine.rounds.hooks import Hooks
from aclmpi.engine.rounds.local import LocalTraining, round_rate
from aclmpi.engine.rounds.method import overrides
from aclmpi.engine.rounds.objective import LocalObjective
from aclmpi.engine.rounds.sampling import Hosting, clients_a_round
from aclmpi.engine.rounds.server import Server
from aclmpi.engine.rounds.states import copy_of, pack, unpack
from aclmpi.engine.rounds.traffic import Traffic, bytes_of
from aclmpi.engine.scheduling.costs import BYTES_PER_WEIGHT
from aclmpi.engine.trainer.passes import PassSettings
from aclmpi.models.scopes import Scopes
from aclmpi.models.state import State

CLIENT_STATE = Label("a client's own weights and state, for the rank that trains it", Content.MODEL)
# The entry of a client's state in which the engine keeps the client's own weights.
KEPT_WEIGHTS = "vector"


@dataclass(frozen=True, kw_only=True)
class ClientUpdate:
    """What one client gives back in a round. The next client's training may overwrite it."""

    client: int
    model: int  # the global model that it started from
    loss: Tensor  # its mean training loss
    weight: float  # in the mean
    weights: Tensor  # a weight vector if the engine trained it, and else empty
    tensors: State = field(default_factory=dict)  # what a method's own `client_update` returned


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
        hooks: Hooks,
        settings: PassSettings,
        config: FedConfig,
        *,
        hosting: Hosting,
        team: Team,
        held: Held,
        isolated: bool,
    ) -> None:
        method = hooks.method
        self.method = method
        self.hooks = hooks
        self.settings = settings
        self.config = config
        self.hosting = hosting
        self.team = team
        self.sizes = hosting.sizes
        self.at_home = np.flatnonzero(hosting.homes == team.world.rank)
        self.states: dict[int, State] = {}
        self.has_own_update = overrides(method, "client_update", "client_weight")
        self._traffic = Traffic()
        self._examples_taken = 0  # by `take_traffic`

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
        self._own_bytes = BYTES_PER_WEIGHT * len(own_columns)
        self._drawn_share = clients_a_round(self.sizes, config.share) / np.count_nonzero(self.sizes)
        self._frozen_names = {
            name
            for name, parameter in template.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }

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
        keeps_weights = self._keeps_a_part or self.method.keeps_models
        return keeps_weights or overrides(self.method, "client_model")

    def local_training(self, client: int) -> LocalTraining:
        """Return the local training of a client's architecture."""
        return self.by_architecture[self.settings.architectures.of_client[client]]

    def cohort(self, clients: np.ndarray, server: Server) -> Cohort:
        """Return some clients that this rank holds, as a method may question them."""
        local = self.by_architecture[0]
        return Cohort(clients, local, sizes=self.sizes[clients], groups=server.groups[clients])

    def choose_models(self, clients: np.ndarray, server: Server) -> dict[int, int]:
        """Return the global model that each of some clients, which this rank holds, picks."""
        chosen = self.method.choose_models(server.weights, self.cohort(clients, server))
        return dict(zip(clients.tolist(), chosen.tolist(), strict=True))

    def start_of(self, client: int, model: int, server: Server) -> Tensor:
        """Return the weight vector that a client starts from.

        That is global `model`'s, with the client's own parameters in place. If the method has no
        global model, it is the client's last.
        """
        initial = self.local_training(client).models.initial
        kept = self.states.get(client, {}).get(KEPT_WEIGHTS)
        if len(server.weights) == 0:
            return initial if kept is None else kept
        weights = server.weights[model]
        if self._keeps_a_part:
            own = initial[self.own_columns] if kept is None else kept
            return weights.index_copy(0, self.own_columns, own)
        return weights

    def load_start(self, client: int, model: int, server: Server, index: int = 0) -> nn.Module:
        """Return working model `index`, with the weights of `start_of`."""
        return self.local_training(client).models.load(self.start_of(client, model, server), index)

    def served_model(self, client: int, model: int, server: Server) -> nn.Module:
        """Return the working model as a client at home is scored without `client_model`."""
        state = self.states.get(client, {})
        if self.method.keeps_models and KEPT_WEIGHTS in state:
            return self.local_training(client).models.load(state[KEPT_WEIGHTS])
        return self.load_start(client, model, server)

    def handle(
        self, client: int, model: nn.Module, server: Server, number: int, *, lr: float
    ) -> tuple[Client, OwnExamples]:
        """Return a client as a hook with this `model` gets it in round `number`, and its examples.

        Its state and its message are copies.
        """
        examples = OwnExamples(client, self.local_training(client), model, key=number)
        handle = Client(
            examples if self.sizes[client] else None,
            number=client,
            size=int(self.sizes[client]),
            state=copy_of(self.states.get(client, {})),
            message=copy_of(server.message) if server.message else None,
            round=number,
            fed=self.config,
            lr=lr,
            drawn_share=self._drawn_share,
        )
        return handle, examples

    def count_bytes(self, *, up: int = 0, down: int = 0) -> None:
        """Count what clients that this rank answers for would send to a server, and get from it."""
        self._traffic.bytes_up += up
        self._traffic.bytes_down += down

    def take_traffic(self) -> Traffic:
        """Return what this rank's clients have trained on, sent and got since the last call."""
        traffic = self._traffic
        traffic.examples = self.examples - self._examples_taken
        self._traffic = Traffic()
        self._examples_taken = self.examples
        return traffic

    def train(
        self,
        clients: Sequence[int],
        models: Mapping[int, int],
        objective: LocalObjective,
        server: Server,
        number: int,
    ) -> Iterator[ClientUpdate]:
        """Yield the updates of `clients` in round `number`. `models` has each one's choice."""
        examples = self.settings.data.train
        for together in self._in_turns(clients):
            examples.x.turn_to(examples.ranges(together, self.sizes))
            local = self.local_training(together[0])
            self.count_bytes(down=len(together) * self._download_bytes(local, server))
            if self.has_own_update:
                (client,) = together
                yield self._call_client_update(client, models[client], server, number)
                continue
            for index, client in enumerate(together):
                self.load_start(client, models[client], server, index)
            yield from self._train_together(together, models, objective, server, number)

    def expect(self, rounds: Sequence[np.ndarray]) -> None:
        """Say which clients train here in this round and the next, so that they can be read."""
        examples = self.settings.data.train
        turns = [together for drawn in rounds for together in self._in_turns(drawn.tolist())]
        examples.x.expect(examples.ranges(list(itertools.chain(*turns)), self.sizes))

    def move(self, clients: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
        """Send the clients' states from one place in the team to another. All must call it."""
        if not self.may_have_state or (sources == targets).all():
            return
        leaving: list[dict[int, bytes]] = [{} for _ in range(self.team.world.size)]
        for client, source, target in zip(clients.tolist(), sources, targets, strict=True):
            if source != target and client in self.states:
                leaving[target][client] = save(pack(self.states.pop(client)))
        for arrived in self.team.world.aggregator.exchange(CLIENT_STATE, leaving):
            for client, data in arrived.items():
                self.states[client] = unpack(load(data), self.settings.data.device)

    def _in_turns(self, clients: Sequence[int]) -> Iterator[list[int]]:
        """Yield the clients that train side by side: by architecture, and the largest first."""
        largest_first = sorted(clients, key=lambda client: -self.sizes[client])
        for local in self.by_architecture:
            alike = [client for client in largest_first if self.local_training(client) is local]
            for first in range(0, len(alike), len(local.models)):
                yield alike[first : first + len(local.models)]

    def _download_bytes(self, local: LocalTraining, server: Server) -> int:
        """Return what a client gets as a round starts: its model, or all that it picks from."""
        picks = overrides(self.method, "choose_models")
        models = len(server.weights) if picks else min(1, len(server.weights))
        return models * (local.models.sent_bytes - self._own_bytes) + bytes_of(server.message)

    def _train_together(
        self,
        clients: list[int],
        models: Mapping[int, int],
        objective: LocalObjective,
        server: Server,
        number: int,
    ) -> Iterator[ClientUpdate]:
        """Do what `RoundMethod.client_update` does, for clients whose models are loaded."""
        local = self.local_training(clients[0])
        losses = local.train(clients, objective, key=number, lr=round_rate(self.config, number))
        if len(server.weights):
            self.count_bytes(up=len(clients) * (local.models.sent_bytes - self._own_bytes))
        for index, client in enumerate(clients):
            weights = local.models.vector(index)
            self._keep_own_weights(client, weights)
            yield ClientUpdate(
                client=client,
                model=models[client],
                loss=losses[index],
                weight=self.sizes[client],
                weights=weights,
            )

    def _call_client_update(
        self, client: int, model: int, server: Server, number: int
    ) -> ClientUpdate:
        """Run a method's own `client_update`, on a module that no other client sees."""
        local = self.local_training(client)
        module = local.models.copy_of(self.start_of(client, model, server))
        lr = round_rate(self.config, number)
        handle, examples = self.handle(client, module, server, number, lr=lr)
        returned = self.hooks.update_client(module, handle)
        sent = {name: returned[name] for name in returned if name not in self._frozen_names}
        local.examples += examples.count
        self.count_bytes(up=bytes_of(sent))

        self.states.pop(client, None)
        if handle.state:
            self.states[client] = dict(handle.state)
        if self.method.keeps_models:
            self._keep_own_weights(client, local.models.vector_of(module))
        return ClientUpdate(
            client=client,
            model=model,
            loss=handle.mean_loss(),
            weight=self.hooks.weigh_client(handle),
            weights=torch.zeros(0),
            tensors=sent,
        )

    def _keep_own_weights(self, client: int, weights: Tensor) -> None:
        if self.method.keeps_models:
            self.states.setdefault(client, {})[KEPT_WEIGHTS] = weights.clone()
        elif self._keeps_a_part:
            self.states.setdefault(client, {})[KEPT_WEIGHTS] = weights[self.own_columns]
