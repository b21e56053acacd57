"""Timing a few real steps of each architecture, and a sum over the ranks."""

import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from scipy.sparse import csr_array

from aclmpi.distributed.reducer import Reducer
from aclmpi.distributed.teams import Team
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job
from aclmpi.engine.rounds.sampling import Hosting
from aclmpi.engine.scheduling.costs import Costs, Curve, ModelCosts, Network, hops, traffic
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.engine.stepwise.batches import Batches, Member
from aclmpi.engine.stepwise.work import GroupTrainer
from aclmpi.models.inference import BATCH_VALUES, in_batches
from aclmpi.models.state import parameter_count, state_of

QUICK_SECONDS = 0.15
MAX_PROBE_BYTES = 2**22
ROUND_BATCHES = 8
# For one process, which has nobody to time a sum with: 10 Gbit/s Ethernet.
ASSUMED_NETWORK = Network(25e-6, 1e9)


def measure(
    workload: Workload, data: ClientData, everyone: Team, ranks: int, seconds: float = QUICK_SECONDS
) -> Costs:
    """Collective: the costs for teams of up to `ranks`, each timed for about `seconds`.

    All ranks work at once, as they will in training, each on a client of its own.
    """
    world, federation = everyone.world, data.federation
    own = None
    if len(federation.mine):
        probe = _Probe(workload, data, everyone.alone(), seconds)
        each = range(len(workload.architectures.templates))
        used = range(len(workload.architectures.configs))
        rounds = [job for job in workload.jobs.values() if job.rounds]
        own = (
            [probe.model(architecture, ranks) for architecture in each],
            {job.name: [probe.round(job, architecture) for architecture in used] for job in rounds},
            federation.read_seconds / workload.examples(federation.owners == world.rank),
        )
    models, curves, read = _mean([found for found in world.allgather(own) if found])
    size = 4 * max(map(parameter_count, workload.architectures.templates))
    network = _network(everyone.reducer, size) if world.size > 1 else ASSUMED_NETWORK
    return world.broadcast(Costs(models, curves, network, read))


def measuring_seconds(costs: Costs, ranks: int) -> float:
    """What `measure` takes in a run on so many ranks."""
    seconds = QUICK_SECONDS * sum(map(len, costs.rounds.values()))
    for model in costs.models:
        turn = model.passes.seconds[-(ranks - 1).bit_length() - 1 :].sum() + 8 * model.score
        seconds += model.setup + turn + max(2 * turn, QUICK_SECONDS)
    return float(seconds)


def _mean(items: list[Any]) -> Any:
    """Of nested containers that have one shape."""
    first = items[0]
    if isinstance(first, dict):
        return {key: _mean([item[key] for item in items]) for key in first}
    if isinstance(first, list | tuple):
        parts = [_mean(list(part)) for part in zip(*items, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else parts
    return np.mean(items, 0)


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class _Probe:
    def __init__(self, workload: Workload, data: ClientData, alone: Team, seconds: float) -> None:
        self.workload, self.data, self.alone, self.seconds = workload, data, alone, seconds
        mine, self.quick = data.federation.mine, seconds <= QUICK_SECONDS
        self.client = int(mine[workload.sizes[mine].argmax()])

    def timings(self, calls: Mapping[Any, Callable[[], object]]) -> dict[Any, np.ndarray]:
        """The calls take turns, so that drift affects them alike. The first turn is a warm-up."""
        found: dict[Any, list[float]] = {key: [] for key in calls}
        for turn in range(round(500 * self.seconds)):
            for key, call in calls.items():
                began = time.perf_counter()
                call()
                finish(self.data.device)
                found[key].append(time.perf_counter() - began)
            if turn > 1 and sum(sum(each[1:]) for each in found.values()) > self.seconds:
                break
        return {key: np.array(each[1:]) for key, each in found.items()}

    def typical(self, timings: np.ndarray) -> float:
        """A few timings are spoilt by one interruption, and many should count their share."""
        return float(np.quantile(timings, 0.25) if self.quick else timings.mean())

    def trainer(self, architecture: int, count: int) -> GroupTrainer:
        clients = len(self.workload.sizes)
        weights = csr_array(
            (np.ones(count), ([*range(count)], [self.client] * count)), (count, clients)
        )
        groups = np.arange(max(clients, count)) % count
        kinds = filter(None, (job.members for job in self.workload.jobs.values()))
        members = next((kind for kind in kinds if kind.architecture == architecture), None)
        job = Job("probe", groups, weights, 10**9, 1e-6, members=members)
        of_client = np.full(len(groups), architecture)
        architectures = replace(self.workload.architectures, of_client=of_client)
        return GroupTrainer(
            job, range(count), architectures, self.data, self.alone, self.workload.config.train
        )

    def model(self, architecture: int, ranks: int) -> ModelCosts:
        workload, data = self.workload, self.data
        began, steps = time.perf_counter(), itertools.count()
        trainer = self.trainer(architecture, 1)
        model, train = trainer.stack.models[0], trainer.config
        save(state_of(model))
        setup = time.perf_counter() - began

        def afresh() -> None:
            """A model's first step is slower, as it touches new memory."""
            new = self.trainer(architecture, 1)
            new.step(0)
            save(state_of(new.stack.models[0]))

        def step(trainer: GroupTrainer, batches: Batches) -> None:
            trainer.batches = batches
            trainer.step(next(steps) % batches.length)

        calls: dict[Any, Callable[[], object]] = {}
        batches = sorted({-(-train.batch // 2**i) for i in range((ranks - 1).bit_length() + 1)})
        for batch in batches:
            config = train.model_copy(update={"batch": batch})
            calls[batch] = partial(
                step, trainer, Batches(trainer.job, [0], Member(), data, config, 0)
            )
        most = max(job.weights.shape[0] for job in workload.jobs.values())
        most = min(most, workload.architectures.stack_size(architecture))
        counts = sorted({3, most}) if most > 2 else []
        for count in counts:
            stacked = self.trainer(architecture, count)
            calls["stack", count] = partial(step, stacked, stacked.batches)
        calls["update"] = partial(trainer.update, 0)
        values = data.train.x[0].numel()
        room = 8 if self.quick else max(8, BATCH_VALUES[data.device.type] // values)
        tested = int(np.clip(workload.test_sizes.mean(), 1, room))
        rows = data.on_device(np.arange(tested) % len(data.train.x))
        calls["score"] = partial(
            in_batches, model, rows, values, partial(data.outputs, model, data.train)
        )

        timings = self.timings(calls if self.quick else calls | {"afresh": afresh})
        took = {key: self.typical(each) for key, each in timings.items()}
        whole = np.maximum.accumulate([took[batch] for batch in batches])
        update, full = min(took["update"], whole[0] / 2), timings[train.batch]
        return ModelCosts(
            Curve(np.array(batches), whole - update),
            Curve(
                np.array([1, *counts]), np.array([whole[-1], *(took["stack", n] for n in counts)])
            ),
            update,
            took["score"] / tested,
            setup if self.quick else max(took["afresh"] - whole[-1], 0),
            min(float(np.median(np.abs(full / np.median(full) - 1))) * 1.5, 0.1),
        )

    def round(self, job: Job, architecture: int) -> Curve:
        """Rounds of one short epoch in each phase, as if no other client had examples."""
        assert job.rounds
        workload, config = self.workload, self.workload.config
        sizes, batch = np.zeros_like(workload.sizes), config.fed.batch
        sizes[self.client] = min(workload.sizes[self.client], ROUND_BATCHES * batch)
        of_client = np.full(len(sizes), architecture)
        architectures = replace(workload.architectures, of_client=of_client)
        hosting = Hosting(sizes, 1, None, sizes)
        method = job.rounds(job, architectures, self.data, self.alone, config, hosting)
        objective = method.begin(1, np.array([self.client]), [self.client])
        counts = sorted({1, method.trainer(self.client).seats})
        total = torch.zeros_like(method.start(self.client))

        def train(count: int, place: int) -> None:
            brief = objective._replace(phases=[objective.phases[place]._replace(epochs=1)])
            for _, _, vector in method.trained([self.client] * count, brief, 1):
                total.add_(vector)

        phases = list(enumerate(objective.phases))
        timings = self.timings({(n, i): partial(train, n, i) for n in counts for i, _ in phases})
        took = [sum(p.epochs * self.typical(timings[n, i]) for i, p in phases) for n in counts]
        return Curve(np.array(counts), np.array(took) / -(-sizes[self.client] // batch))


def _network(reducer: Reducer, size: int) -> Network:
    def seconds(values: int) -> float:
        """Few repeats on a slow network, where the bytes count."""
        message, timings = torch.zeros(values, device=reducer.device), list[float]()
        while len(timings) < 2 or (len(timings) < 9 and sum(timings) < 0.05):
            began = time.perf_counter()
            reducer.sum(message)
            finish(reducer.device)
            timings.append(float(reducer.world.max(np.array([time.perf_counter() - began]))[0]))
        return float(np.median(timings[1:]))

    ranks, size = reducer.world.size, int(np.clip(size, 2**18, MAX_PROBE_BYTES))
    short, long = seconds(1), seconds(size // 4)
    return Network(short / hops(ranks), traffic(size, ranks) / max(long - short, long / 2))
