"""The step between a round's clients and its server: who takes part, and the mean they give."""

from contextlib import nullcontext
from dataclasses import fields
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.engine.jobs import Diverged, Job, Output
from aclmpi.engine.rounds.hosted import HostedClients
from aclmpi.engine.rounds.method import overrides
from aclmpi.engine.rounds.personal import PersonalModels
from aclmpi.engine.rounds.round import train_clients
from aclmpi.engine.rounds.sampling import ClientSampler
from aclmpi.engine.rounds.server import Server
from aclmpi.engine.rounds.sums import RoundTally, RoundTotals, TensorSums, UpdateSums, VectorSums
from aclmpi.engine.rounds.traffic import Traffic
from aclmpi.errors import listing
from aclmpi.models.state import State
from aclmpi.planning.grouping.partition import renumber_groups

CHOICES = Label("the global model that each client picks", Content.STATISTIC)


class Averaging(Protocol):
    """Draws each round's clients, and takes their updates to the server, whatever the method."""

    state: State  # tensors of its own, which a checkpoint stores beside the server's
    scored_clients: np.ndarray  # those of the job that this rank scores
    traffic: Tensor  # the fields of `Traffic`, over all rounds so far; NaN where not known

    @property
    def examples(self) -> int:
        """The number of examples trained on here, as far as that may be told."""

    def step(self, number: int) -> float:
        """Play a round, and return its mean loss. Every rank of the team must call it."""

    def outputs(self, rounds: int) -> list[Output]:
        """Return the models after so many rounds, as they may be published. All must call it."""


class WeightedAveraging:
    """Draws a fixed number of clients a round, and takes a weighted mean of their updates."""

    def __init__(self, job: Job, clients: HostedClients, server: Server) -> None:
        self._job = job
        self._clients = clients
        self._server = server
        seed = clients.settings.architectures.seed
        self._sampler = ClientSampler(clients.sizes, clients.config.share, seed)
        self.state: State = {}
        self.scored_clients = clients.at_home
        self.traffic = torch.zeros(len(fields(Traffic)), dtype=torch.float64)

    @property
    def examples(self) -> int:
        return self._clients.examples

    def step(self, number: int) -> float:
        drawn = self._sampler.draw(number)
        if self._clients.settings.data.is_spooled:
            self._read_ahead([drawn, self._sampler.draw(number + 1)])
        return self.play(number, drawn)

    def _read_ahead(self, rounds: list[np.ndarray]) -> None:
        clients = self._clients
        rank = clients.team.world.rank
        clients.expect([drawn[clients.hosting.places(drawn) == rank] for drawn in rounds])

    def play(self, number: int, drawn: np.ndarray) -> float:
        """Play a round with these clients, and return their mean training loss."""
        clients = self._clients
        homes = clients.hosting.homes[drawn]
        places = clients.hosting.places(drawn)
        drawn_here = drawn[places == clients.team.world.rank]
        total_size = clients.sizes[drawn].sum()

        clients.move(drawn, homes, places)
        updates = train_clients(
            number, clients, self._server, drawn=drawn, drawn_here=drawn_here, job=self._job
        )
        make_sums = TensorSums if clients.has_own_update else VectorSums
        sums: UpdateSums = make_sums(clients, self._server, number)
        tally = RoundTally(clients, self._server)
        # Only the rank that runs a hook meets a mistake in it.
        with clients.team.world.agreement() if clients.has_own_update else nullcontext():
            for update in updates:
                sums.add(update, update.weight / total_size)
                tally.add(update, update.weight / total_size)
        clients.move(drawn, places, homes)

        sums.combine()
        totals = tally.combine(clients.take_traffic())
        self._check_finite(number, totals)
        self.traffic += torch.from_numpy(totals.traffic)
        for model in np.flatnonzero(totals.shares).tolist():  # one that nobody chose stays as it is
            sums.update_server(model, totals.shares[model])
        return float(totals.losses[drawn].mean())

    def outputs(self, rounds: int) -> list[Output]:
        clients = self._clients
        server = self._server
        choices = self._share_choices()
        models = {client: int(choices[client]) for client in clients.at_home.tolist()}
        groups = np.arange(len(choices)) if clients.have_own_models else renumber_groups(choices)
        if overrides(clients.method, "client_model"):
            personal = PersonalModels(clients, server, models=models, rounds=rounds)
            served = Output(groups, personal.model_of)
        else:
            served = Output(
                groups, lambda client: clients.served_model(client, models[client], server)
            )
        if not clients.method.has_global_output:
            return [served]
        everyones = Output(
            np.zeros_like(groups), lambda client: clients.load_start(client, 0, server)
        )
        return [served, everyones]

    def _share_choices(self) -> np.ndarray:
        """Return every client's global model. Every rank of the team must call it.

        A client without training examples gets the model whose clients have most.
        """
        clients = self._clients
        choices = np.zeros(len(clients.sizes), np.int64)
        if len(self._server.weights) <= 1:
            return choices
        with_examples = clients.at_home[clients.sizes[clients.at_home] > 0]
        choices[with_examples] = list(clients.choose_models(with_examples, self._server).values())
        choices = clients.team.world.aggregator.sum(CHOICES, choices)
        choices[clients.sizes == 0] = np.bincount(choices, clients.sizes).argmax()
        return choices

    def _check_finite(self, number: int, totals: RoundTotals) -> None:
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
