"""One round, as a method's server sees it."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.engine.jobs import Job
from aclmpi.engine.releasing import sum_over_team
from aclmpi.engine.rounds.hosted import ClientUpdate, HostedClients
from aclmpi.engine.rounds.local import round_rate
from aclmpi.engine.rounds.objective import LocalObjective
from aclmpi.engine.rounds.server import Server
from aclmpi.models.state import State

MEAN_LOSSES = Label("each client's mean loss under a global model", Content.STATISTIC)
ONE_CLIENTS_MODEL = Label("a model that one client trained alone", Content.MODEL)


class Round:
    """What `RoundMethod.begin_round` may look at, and the questions that it may put to clients.

    Every question is answered on every rank of the team, so all must ask the same, in the same
    order. A method does that by itself, since nothing here tells it which rank it runs on.
    """

    def __init__(
        self,
        number: int,
        clients: HostedClients,
        server: Server,
        *,
        drawn: np.ndarray,
        drawn_here: np.ndarray,
        job: Job,
    ) -> None:
        self.number = number  # counted from 0
        self.total_rounds = job.steps
        self.drawn = drawn  # the clients that take part
        self.config = clients.config
        self.sizes = clients.sizes  # of all clients
        self.plan_weights = job.weights  # (models, clients), as the method's plan has them
        self.architectures = clients.settings.architectures
        self.data = clients.settings.data
        self.state = server.state  # the server's
        self._clients = clients
        self._server = server
        self._drawn_here = drawn_here
        self._team = clients.team

    @property
    def global_weights(self) -> Tensor:
        """A weight vector for each global model."""
        return self._server.weights

    @property
    def groups(self) -> np.ndarray:
        """The global model that the server has for each client."""
        return self._server.groups

    def split_group(self, model: int, leaving: np.ndarray) -> None:
        """Give the clients `leaving` a global model of their own, which starts as `model` is."""
        self._server.split(model, leaving)

    def global_model(self) -> nn.Module:
        """Return the first global model as a module, which the next question overwrites."""
        return self._clients.by_architecture[0].models.load(self.global_weights[0])

    def ask_drawn(
        self, label: Label, question: Callable[[nn.Module, int], Tensor]
    ) -> dict[int, Tensor]:
        """Return `question(model, client)` for each of the round's clients, before it trains.

        The traffic is as if each of them got all the answers.
        """
        own_answers = {}
        for client in self._drawn_here.tolist():
            own_answers[client] = question(
                self._clients.load_start(client, 0, self._server), client
            )
            self._clients.count_bytes(up=own_answers[client].nbytes)
        answers = self._collect(label, own_answers)
        size = sum(answer.nbytes for answer in answers.values())
        self._clients.count_bytes(down=len(self._drawn_here) * size)
        return answers

    def read_states(
        self, label: Label, clients: np.ndarray, read: Callable[[State], Tensor]
    ) -> dict[int, Tensor]:
        """Return `read(state)` for those of `clients` that have a state.

        It is for what they have sent before, and a server would have kept. So it adds no traffic.
        """
        states = self._clients.states
        held_here = [client for client in clients.tolist() if client in states]
        return self._collect(label, {client: read(states[client]) for client in held_here})

    def sum_states(
        self, label: Label, weights: Mapping[int, float], name: str, *, length: int
    ) -> Tensor:
        """Return the weighted sum of a vector in some clients' states, without traffic."""
        total = self.global_weights.new_zeros(length)
        for client in sorted(weights.keys() & self._clients.states.keys()):
            total.add_(self._clients.states[client][name], alpha=weights[client])
        sum_over_team(self._team, label, total)
        return total

    def ask_mean_losses(self, weights: Tensor) -> np.ndarray:
        """Return every client's mean loss on its training examples, under a weight vector."""
        clients = self._clients
        asked = clients.at_home[self.sizes[clients.at_home] > 0]
        losses = np.zeros(len(self.sizes))
        losses[asked] = clients.cohort(asked, self._server).mean_losses(weights)
        clients.count_bytes(down=len(asked) * weights.nbytes)
        return self._team.world.aggregator.sum(MEAN_LOSSES, losses)

    def ask_inputs(self, label: Label, positions: np.ndarray) -> np.ndarray:
        """Return the raw inputs at some positions among all clients' training examples.

        They travel between the ranks, unless every rank has read all the clients.
        """
        ends = np.cumsum(self.sizes)
        clients = np.searchsorted(ends, positions, side="right")
        within_client = positions - (ends - self.sizes)[clients]
        rows = self.data.train.first[clients] + within_client
        inputs = self.data.federation.train.x
        hosting = self._clients.hosting
        size = len(rows) * self.data.train.values_each * inputs.dtype.itemsize
        self._clients.count_bytes(up=size if self._team.world.is_root else 0)
        self._clients.count_bytes(down=len(self._drawn_here) * size)
        if not hosting.pinned:
            return np.asarray(inputs[rows])
        homes = hosting.homes[clients]
        own_inputs = np.asarray(inputs[rows[homes == self._team.world.rank]], np.float32)
        return self._team.world.aggregator.by_client(label, own_inputs, homes)

    def ask_to_train_alone(self, client: int, objective: LocalObjective, *, key: int) -> Tensor:
        """Return the weight vector that one client trains from the run's initial model.

        `key` names its random streams, and must differ from every round's number.
        """
        local = self._clients.local_training(client)
        weights = torch.zeros_like(local.models.initial)
        if client in self._clients.at_home:
            local.models.load(local.models.initial)
            local.train([client], objective, key=key, lr=round_rate(self.config, self.number))
            self._clients.count_bytes(up=weights.nbytes, down=weights.nbytes)
            weights.copy_(local.models.vector())
        sum_over_team(self._team, ONE_CLIENTS_MODEL, weights)
        return weights

    def _collect(self, label: Label, own: dict[int, Tensor]) -> dict[int, Tensor]:
        """Return the tensors of all ranks, by client."""
        arrays = {client: tensor.cpu().numpy() for client, tensor in own.items()}
        collected: dict[int, Tensor] = {}
        for by_client in self._team.world.aggregator.collect(label, arrays):
            collected |= {client: self.data.on_device(each) for client, each in by_client.items()}
        return collected


def train_clients(
    number: int,
    clients: HostedClients,
    server: Server,
    *,
    drawn: np.ndarray,
    drawn_here: np.ndarray,
    job: Job,
) -> Iterator[ClientUpdate]:
    """Begin a round, and return the updates of those of its clients that train on this rank.

    Every rank of the team must call it. The clients train as the updates are taken.
    """
    this_round = Round(number, clients, server, drawn=drawn, drawn_here=drawn_here, job=job)
    objective = clients.method.begin_round(this_round)
    models = clients.choose_models(drawn_here, server)
    return clients.train(drawn_here.tolist(), models, objective, server, number)
