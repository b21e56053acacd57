"""One round, as a method's server sees it."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.engine.jobs import Job
from aclmpi.engine.releasing import sum_over_team
from aclmpi.engine.rounds.hosted import ClientUpdate, HostedClients
from aclmpi.engine.rounds.objective import LocalObjective
from aclmpi.engine.rounds.server import Server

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
        self.global_weights = server.weights  # a weight vector for each global model
        self._clients = clients
        self._server = server
        self._drawn_here = drawn_here
        self._team = clients.team

    def global_model(self) -> nn.Module:
        """Return the first global model as a module, which the next question overwrites."""
        return self._clients.by_architecture[0].models.load(self.global_weights[0])

    def ask_drawn(
        self, label: Label, question: Callable[[nn.Module, int], Tensor]
    ) -> dict[int, Tensor]:
        """Return `question(model, client)` for each of the round's clients, before it trains."""
        own_answers = {}
        for client in self._drawn_here.tolist():
            model = self._clients.load_start(client, 0, self._server)
            own_answers[client] = question(model, client).cpu().numpy()
        answers: dict[int, Tensor] = {}
        for by_client in self._team.world.aggregator.collect(label, own_answers):
            answers |= {client: self.data.on_device(each) for client, each in by_client.items()}
        return answers

    def ask_mean_losses(self, weights: Tensor) -> np.ndarray:
        """Return every client's mean loss on its training examples, under a weight vector."""
        at_home = self._clients.at_home
        losses = np.zeros(len(self.sizes))
        losses[at_home] = self._clients.cohort(at_home).mean_losses(weights)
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
        if not hosting.pinned:
            return inputs[rows]
        homes = hosting.homes[clients]
        own_inputs = inputs[rows[homes == self._team.world.rank]].astype(np.float32)
        return self._team.world.aggregator.by_client(label, own_inputs, homes)

    def ask_to_train_alone(self, client: int, objective: LocalObjective, *, key: int) -> Tensor:
        """Return the weight vector that one client trains from the run's initial model.

        `key` names its random streams, and must differ from every round's number.
        """
        local = self._clients.local_training(client)
        weights = torch.zeros_like(local.models.initial)
        if client in self._clients.at_home:
            local.models.load(local.models.initial)
            local.train([client], local.start_streams([client], key), objective)
            weights.copy_(local.models.vector())
        sum_over_team(self._team, ONE_CLIENTS_MODEL, weights)
        return weights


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
