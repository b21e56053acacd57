"""Round-based work: draw clients, spread them over the team, train each, and average."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import Config
from aclmpi.distributed.teams import Team
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import SHARED, Diverged, Job, Output
from aclmpi.engine.rounds.local import LocalObjective, LocalTrainer, Phase
from aclmpi.engine.rounds.sampling import ClientSampler, Hosting
from aclmpi.errors import listing
from aclmpi.models.scopes import Scopes
from aclmpi.models.state import State


class RoundMethod:
    """FedAvg, with a hook for each thing that another method changes.

    `shared` has the averaged models, alike on every rank of the team. `personal` has what a
    client keeps, from the first round in which it takes part. Between rounds that is at its home.
    """

    also_yields: tuple[str, ...] = ()  # the names of further outputs
    stacks = True  # whether clients may train side by side, which a penalty rules out
    keeps_models = False  # whether a client keeps its whole model

    def __init__(
        self,
        job: Job,
        architectures: Architectures,
        data: ClientData,
        team: Team,
        config: Config,
        hosting: Hosting,
    ) -> None:
        self.job, self.architectures, self.data, self.team = job, architectures, data, team
        self.config, self.hosting, self.sizes = config.fed, hosting, hosting.sizes
        self.trainers = [
            LocalTrainer(
                architectures,
                i,
                data,
                self.sizes,
                config.fed,
                job.label_prior,
                self.stacks,
                job.held_by(0),
            )
            for i in range(len(architectures.configs))
        ]
        self.scopes = Scopes(
            architectures.templates[0], self.own_places(architectures.templates[0])
        )
        self._own = data.on_device(self.scopes.columns(self.scopes.own))
        self.shared = self.trainers[0].initial.repeat(self.shared_models(config), 1)
        self.personal: dict[int, Tensor] = {}
        self.sampler = ClientSampler(self.sizes, config.fed.share, config.seed)
        self.clients = np.flatnonzero(hosting.homes == team.world.rank)
        self._losses = np.zeros(job.curve_points)

    @classmethod
    def shared_models(cls, config: Config) -> int:
        return 1

    @classmethod
    def own_places(cls, template: nn.Module) -> list[int]:
        """The parameters that each client keeps, and that are never averaged."""
        return []

    @classmethod
    def epochs(cls, config: Config) -> int:
        """A client's, in all phases of a round."""
        return config.fed.epochs

    @classmethod
    def scored_examples(cls, config: Config, sizes: np.ndarray) -> float:
        """How many examples `begin` passes forward, on a rank with clients of these sizes."""
        return 0

    def begin(self, number: int, drawn: np.ndarray, mine: list[int]) -> LocalObjective:
        """Collective, at the start of a round in which this rank trains `mine` of the `drawn`."""
        return LocalObjective([Phase(self.config.epochs)])

    def slot(self, client: int) -> int:
        """The shared model that the client trains this round."""
        return 0

    def start(self, client: int) -> Tensor:
        vector = self.shared[self.slot(client)]
        if not self.scopes.own:
            return vector
        own = self.personal.get(client)
        own = self.trainers[0].initial[self._own] if own is None else own
        return vector.index_copy(0, self._own, own)

    def outputs(self) -> list[Output]:
        clients = np.arange(len(self.sizes))
        groups = clients if self.scopes.own or not len(self.shared) else np.zeros_like(clients)
        return [Output(groups, lambda client: self.loaded(client, self.start(client)))]

    def trainer(self, client: int) -> LocalTrainer:
        return self.trainers[self.architectures.of_client[client]]

    def loaded(self, client: int, vector: Tensor) -> nn.Module:
        return self.trainer(client).load(vector)

    @property
    def examples(self) -> int:
        return sum(trainer.examples for trainer in self.trainers)

    def step(self, step: int) -> None:
        loss = self.play(step, self.sampler.draw(step))
        self._losses[step * len(self._losses) // self.job.steps] += loss * self.team.world.is_root

    def play(self, number: int, drawn: np.ndarray) -> float:
        """One round. Clients weigh by their examples. Returns their mean training loss."""
        homes, places = self.hosting.homes[drawn], self.hosting.places(drawn)
        mine = drawn[places == self.team.world.rank].tolist()
        self._move(drawn, homes, places)
        objective, weights = self.begin(number, drawn, mine), self.sizes / self.sizes[drawn].sum()
        sums, shares = torch.zeros_like(self.shared), np.zeros(len(self.shared))
        checks = torch.zeros((2, len(self.sizes)), device=self.data.device)
        for client, loss, vector in self.trained(mine, objective, number):
            checks[0, client], checks[1, client] = loss, vector.sum()
            if self.keeps_models or self.scopes.own:
                self.personal[client] = vector.clone() if self.keeps_models else vector[self._own]
            if len(sums):
                sums[self.slot(client)].add_(vector, alpha=weights[client])
                shares[self.slot(client)] += weights[client]
        self._move(drawn, places, homes)

        self.team.reducer.sum(sums.index_fill_(1, self._own, 0))
        found = self.team.world.sum(np.concatenate([checks.cpu().numpy().ravel(), shares]))
        losses, totals, shares = np.split(found, [len(self.sizes), 2 * len(self.sizes)])
        if len(broken := np.flatnonzero(~np.isfinite(losses + totals))):
            names = listing(repr(self.data.federation.names[i]) for i in broken)
            raise Diverged(
                f"{self.job.name}: in round {number + 1} the model of client {names} became NaN or "
                f"infinite, so it is not saved. Lower fed.lr (now {self.config.lr:g}), or look for "
                "values in that data that the model cannot take."
            )
        for k in np.flatnonzero(shares):  # a model that no client chose stays as it is
            torch.div(sums[k], shares[k], out=self.shared[k])
        return float(losses[drawn].mean())

    def settle(self, done: int) -> np.ndarray:
        losses, self._losses = self._losses, np.zeros_like(self._losses)
        return losses

    def snapshots(self) -> Iterator[tuple[int, State]]:
        if self.team.world.is_root:
            yield SHARED, {"vector": self.shared.cpu()}
        for client, vector in self.personal.items():
            yield client, {"vector": vector.cpu()}

    def restore(self, snapshots: Mapping[int, State]) -> None:
        self.personal = {n: state["vector"].to(self.data.device) for n, state in snapshots.items()}
        self.shared.copy_(self.personal.pop(SHARED))

    def model_bytes(self) -> int:
        seats = sum(3 * trainer.stack.parameters.nbytes for trainer in self.trainers)
        return seats + 2 * self.shared.nbytes + sum(v.nbytes for v in self.personal.values())

    def trained(
        self, clients: Sequence[int], objective: LocalObjective, number: int
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each client with its mean loss and its vector, which the next may overwrite."""
        clients = sorted(clients, key=lambda client: -self.sizes[client])
        for trainer in self.trainers:
            own = [client for client in clients if self.trainer(client) is trainer]
            for first in range(0, len(own), trainer.seats):
                seated = own[first : first + trainer.seats]
                for seat, client in enumerate(seated):
                    trainer.load(self.start(client), seat)
                losses = trainer.train(seated, objective, number)
                for seat, client in enumerate(seated):
                    yield client, losses[seat], trainer.vector(seat)

    def _move(self, clients: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
        """Collective: what the clients keep follows them to other ranks."""
        if (sources == targets).all() or not (self.keeps_models or self.scopes.own):
            return
        leaving: list[dict[int, np.ndarray]] = [{} for _ in range(self.team.world.size)]
        for client, source, target in zip(clients.tolist(), sources, targets, strict=True):
            if source != target and client in self.personal:
                leaving[target][client] = self.personal.pop(client).cpu().numpy()
        for arrived in self.team.world.exchange(leaving):
            self.personal |= {
                c: torch.tensor(v, device=self.data.device) for c, v in arrived.items()
            }
