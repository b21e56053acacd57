"""Round-based work, as the loop sees it: rounds as steps, and both sides' state as snapshots."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from aclmpi.config.federated import FedConfig
from aclmpi.distributed.teams import Team
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job, Output
from aclmpi.engine.kind import SHARED
from aclmpi.engine.rounds.averaging import Averaging, WeightedAveraging
from aclmpi.engine.rounds.hosted import HostedClients
from aclmpi.engine.rounds.method import RoundMethod
from aclmpi.engine.rounds.sampling import Hosting
from aclmpi.engine.rounds.server import Server
from aclmpi.engine.trainer.passes import PassSettings
from aclmpi.models.state import State, host_copy

# A model in training has its weights, their gradients and their momentum.
COPIES_IN_TRAINING = 3
# The server has its models, and the sums from which it makes the next.
COPIES_AT_SERVER = 2

MakeAveraging = Callable[[Job, HostedClients, Server], Averaging]


class RoundWork:
    """One rank's part in the rounds of a method.

    The server's snapshot has the number `SHARED`, and a client's has the client's number. See
    `HostedClients` for `isolated`.
    """

    def __init__(
        self,
        job: Job,
        method: RoundMethod,
        config: FedConfig,
        *,
        architectures: Architectures,
        data: ClientData,
        team: Team,
        hosting: Hosting,
        make_averaging: MakeAveraging = WeightedAveraging,
        isolated: bool = False,
    ) -> None:
        self.job = job
        self._device = data.device
        self._is_root = team.world.is_root
        settings = PassSettings(data=data, architectures=architectures, label_prior=job.label_prior)
        self.hosted = HostedClients(
            method,
            settings,
            config,
            hosting=hosting,
            team=team,
            held=job.held_by(0),
            isolated=isolated,
        )
        initial = self.hosted.by_architecture[0].models.initial
        self.server = Server(method, architectures.templates[0], initial)
        self.averaging = make_averaging(job, self.hosted, self.server)
        self.clients = self.averaging.scored_clients
        self._curve = np.zeros(job.curve_points)

    @property
    def examples(self) -> int:
        return self.averaging.examples

    def step(self, step: int) -> None:
        loss = self.averaging.step(step)
        if self._is_root:  # the loss is the whole team's
            self._curve[self.job.curve_point(step)] += loss

    def settle(self, done: int) -> np.ndarray:
        losses = self._curve
        self._curve = np.zeros_like(losses)
        return losses

    def outputs(self) -> list[Output]:
        return self.averaging.outputs()

    def snapshots(self) -> Iterator[tuple[int, State]]:
        if self._is_root:
            yield SHARED, self.server.snapshot() | self.averaging.state
        for client, state in self.hosted.states.items():
            yield client, {name: host_copy(tensor) for name, tensor in state.items()}

    def restore(self, snapshots: Mapping[int, State]) -> None:
        self.server.restore(snapshots[SHARED])
        for name, tensor in self.averaging.state.items():
            tensor.copy_(snapshots[SHARED][name])
        for number, snapshot in snapshots.items():
            if number != SHARED:
                state = {name: tensor.to(self._device) for name, tensor in snapshot.items()}
                self.hosted.states[number] = state

    def model_bytes(self) -> int:
        size = COPIES_AT_SERVER * self.server.weights.nbytes
        for local in self.hosted.by_architecture:
            size += COPIES_IN_TRAINING * local.models.stack.parameters.nbytes
        for state in (self.server.state, *self.hosted.states.values()):
            size += sum(tensor.nbytes for tensor in state.values())
        return size
