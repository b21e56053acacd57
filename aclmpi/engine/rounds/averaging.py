"""The step between a round's clients and its server: who takes part, and the mean they give."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.engine.jobs import Diverged, Job, Output
from aclmpi.engine.releasing import sum_over_team
from aclmpi.engine.rounds.hosted import ClientUpdate, HostedClients
from aclmpi.engine.rounds.round import train_clients
from aclmpi.engine.rounds.sampling import ClientSampler
from aclmpi.engine.rounds.server import Server
from aclmpi.errors import listing
from aclmpi.models.state import State
from aclmpi.planning.grouping.partition import renumber_groups

UPDATES = Label("the sum of what a round's clients trained", Content.MODEL)
UPDATE_SHAPES = Label("the names and shapes of what clients return", Content.PUBLIC)
LOSSES = Label("each client's training loss, and the sum of its weights", Content.STATISTIC)
CHOICES = Label("the global model that each client picks", Content.STATISTIC)


class Averaging(Protocol):
    """Draws each round's clients, and takes their updates to the server, whatever the method."""

    state: State  # tensors of its own, which a checkpoint stores beside the server's
    scored_clients: np.ndarray  # those of the job that this rank scores

    @property
    def examples(self) -> int:
        """The number of examples trained on here, as far as that may be told."""

    def step(self, number: int) -> float:
        """Play a round, and return its mean loss. Every rank of the team must call it."""

    def outputs(self) -> list[Output]:
        """Return the models as they may be published. Every rank of the team must call it."""


@dataclass(frozen=True, kw_only=True)
class _RoundTotals:
    """What the whole team knows of a round beside the sums of the updates."""

    losses: np.ndarray  # by client
    checksums: np.ndarray  # by client, the sum of its weights, which shows any that is not finite
    shares: np.ndarray  # by global model, what its clients weigh together


class _UpdateSums:
    """The weighted sums of one round's updates: first this rank's, then the team's."""

    def __init__(self, clients: HostedClients, server: Server) -> None:
        self._clients = clients
        self.weights = torch.zeros_like(server.weights)
        self.extras: State = {}
        self._shares = np.zeros(len(server.weights))
        device = clients.settings.data.device
        self._losses = torch.zeros(len(clients.sizes), device=device)
        self._checksums = torch.zeros(len(clients.sizes), device=device)

    def add(self, update: ClientUpdate, share: float) -> None:
        self._losses[update.client] = update.loss
        self._checksums[update.client] = update.weights.sum()
        if len(self.weights):
            self.weights[update.model].add_(update.weights, alpha=share)
            self._shares[update.model] += share
        for name, tensor in update.extras.items():
            self.extras[name] = self.extras.get(name, 0) + share * tensor.float()

    def combine(self) -> _RoundTotals:
        """Sum over the team, and return the totals. Every rank of the team must call it."""
        team = self._clients.team
        self.weights.index_fill_(1, self._clients.own_columns, 0)  # which never leave a client
        sum_over_team(team, UPDATES, self.weights)
        if self._clients.has_own_update:
            self._combine_extras()
        by_client = torch.cat([self._losses, self._checksums]).cpu().numpy()
        totals = team.world.aggregator.sum(LOSSES, np.concatenate([by_client, self._shares]))
        clients = len(self._losses)
        losses, checksums, shares = np.split(totals, [clients, 2 * clients])
        return _RoundTotals(losses=losses, checksums=checksums, shares=shares)

    def _combine_extras(self) -> None:
        """Sum the further tensors, of which a rank that had no client must learn the shapes."""
        team = self._clients.team
        own_shapes = {name: tensor.shape for name, tensor in self.extras.items()}
        shapes: dict[str, torch.Size] = {}
        for of_one_rank in team.world.aggregator.collect(UPDATE_SHAPES, own_shapes):
            shapes |= of_one_rank
        for name, shape in shapes.items():
            if name not in self.extras:
                self.extras[name] = self.weights.new_zeros(shape)
            sum_over_team(team, UPDATES, self.extras[name])


class WeightedAveraging:
    """Draws a fixed number of clients a round, and weighs their updates by their examples."""

    def __init__(self, job: Job, clients: HostedClients, server: Server) -> None:
        self._job = job
        self._clients = clients
        self._server = server
        seed = clients.settings.architectures.seed
        self._sampler = ClientSampler(clients.sizes, clients.config.share, seed)
        self.state: State = {}
        self.scored_clients = clients.at_home

    @property
    def examples(self) -> int:
        return self._clients.examples

    def step(self, number: int) -> float:
        return self.play(number, self._sampler.draw(number))

    def play(self, number: int, drawn: np.ndarray) -> float:
        """Play a round with these clients, and return their mean training loss."""
        clients = self._clients
        homes = clients.hosting.homes[drawn]
        places = clients.hosting.places(drawn)
        drawn_here = drawn[places == clients.team.world.rank]
        shares = clients.sizes / clients.sizes[drawn].sum()

        clients.move(drawn, homes, places)
        updates = train_clients(
            number, clients, self._server, drawn=drawn, drawn_here=drawn_here, job=self._job
        )
        sums = _UpdateSums(clients, self._server)
        for update in updates:
            sums.add(update, shares[update.client])
        clients.move(drawn, places, homes)

        totals = sums.combine()
        self._check_finite(number, totals)
        for model in np.flatnonzero(totals.shares).tolist():  # one that nobody chose stays as it is
            mean = sums.weights[model].div_(totals.shares[model])
            self._server.update(model, mean, sums.extras)
        return float(totals.losses[drawn].mean())

    def outputs(self) -> list[Output]:
        clients = self._clients
        server = self._server
        models = clients.choose_models(clients.at_home, server)
        rounds = self._job.steps
        served = Output(
            groups=self._groups(models),
            model_of=lambda client: clients.served_model(client, models[client], server, rounds),
        )
        if clients.method.global_output is None:
            return [served]
        everyones = Output(
            groups=np.zeros(len(clients.sizes), np.int64),
            model_of=lambda client: clients.load_start(client, 0, server),
        )
        return [served, everyones]

    def _groups(self, models: dict[int, int]) -> np.ndarray:
        """Return every client's model number, given the choices of this rank's clients."""
        clients = self._clients
        if clients.have_own_models:
            return np.arange(len(clients.sizes))
        groups = np.zeros(len(clients.sizes), np.int64)
        if clients.method.global_models == 1:
            return groups
        groups[list(models)] = list(models.values())
        return renumber_groups(clients.team.world.aggregator.sum(CHOICES, groups))

    def _check_finite(self, number: int, totals: _RoundTotals) -> None:
        broken = np.flatnonzero(~np.isfinite(totals.losses + totals.checksums))
        if len(broken) == 0:
            return
        all_names = self._clients.settings.data.federation.names
        names = listing(repr(all_names[client]) for client in broken)
        raise Diverged(
            f"{self._job.name}: in round {number + 1} the model of client {names} became NaN or "
            f"infinite, so it is not saved. Lower fed.lr (now {self._clients.config.lr:g}), or "
            "look for values in that data that the model cannot take."
        )
