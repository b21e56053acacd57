"""Measuring a workload's costs: a few real steps of each kind, and a sum over the ranks."""

import time
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch

from aclmpi.distributed.reducer import Reducer
from aclmpi.distributed.teams import Team
from aclmpi.engine.data import ClientData
from aclmpi.engine.scheduling.costs import (
    BYTES_PER_WEIGHT,
    Costs,
    Network,
    allreduce_bytes,
    allreduce_hops,
)
from aclmpi.engine.scheduling.probe import QUICK_SECONDS, Probe, wait_for_device
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.engine.stepwise.measuring import architecture_seconds, measure_architecture
from aclmpi.models.state import parameter_count

# For one process, which has nobody to time a sum with: 10 Gbit/s Ethernet.
ASSUMED_NETWORK = Network(latency=25e-6, bandwidth=1e9)
# The long message that is timed is as large as a model, within these bounds.
MIN_MESSAGE_BYTES = 2**18
MAX_MESSAGE_BYTES = 2**22
# A sum is repeated less often on a slow network, where the bytes count.
MAX_SUM_REPEATS = 9
SUM_SECONDS = 0.05


def measure(
    workload: Workload, data: ClientData, everyone: Team, ranks: int, seconds: float = QUICK_SECONDS
) -> Costs:
    """Return the costs for teams of up to `ranks`, each timed for about `seconds`.

    Every rank must call it. All work at once, as they will in training, each on its own client.
    """
    world = everyone.world
    own_costs = None
    with world.agreement():  # a user's method may fail on one rank's client alone
        if len(data.train.y):
            probe = Probe(workload, data, everyone.alone(), seconds)
            own_costs = _measure_here(probe, ranks, world.rank)
    costs = _mean([each for each in world.allgather(own_costs) if each is not None])
    if world.size > 1:
        largest = max(parameter_count(template) for template in workload.architectures.templates)
        network = _measure_network(everyone.reducer, BYTES_PER_WEIGHT * largest)
    else:
        network = ASSUMED_NETWORK
    return world.broadcast(replace(costs, network=network))


def measuring_seconds(costs: Costs, ranks: int) -> float:
    """Return the time that `measure` takes in a run on so many ranks."""
    curves = sum(len(own) for own in costs.jobs.values())
    seconds = QUICK_SECONDS * curves
    for architecture_costs in costs.architectures:
        seconds += architecture_seconds(architecture_costs, ranks)
    return float(seconds)


def _measure_here(probe: Probe, ranks: int, rank: int) -> Costs:
    """Return the costs on this rank alone, with an assumed network."""
    workload = probe.workload
    federation = probe.data.federation
    architectures = range(len(workload.architectures.templates))
    examples_read = workload.examples(federation.owners == rank)
    return Costs(
        architectures=[measure_architecture(probe, each, ranks) for each in architectures],
        jobs={name: job.kind.measure(job, probe) for name, job in workload.jobs.items()},
        network=ASSUMED_NETWORK,
        read=float(federation.read_seconds / examples_read),
    )


def _mean(items: list[Any]) -> Any:
    """Return the mean of nested dataclasses, dicts and lists that all have one shape."""
    first = items[0]
    if is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in fields(first)]
        means = {name: _mean([getattr(item, name) for item in items]) for name in names}
        return replace(first, **means)
    if isinstance(first, dict):
        return {key: _mean([item[key] for item in items]) for key in first}
    if isinstance(first, list):
        return [_mean(list(entries)) for entries in zip(*items, strict=True)]
    return np.mean(items, 0)


def _measure_network(reducer: Reducer, model_bytes: int) -> Network:
    """Return the network's speed, from a short sum and a long one. Every rank must call it."""
    ranks = reducer.world.size
    size = int(np.clip(model_bytes, MIN_MESSAGE_BYTES, MAX_MESSAGE_BYTES))
    short = _time_sum(reducer, 1)
    long = _time_sum(reducer, size // BYTES_PER_WEIGHT)
    sending = max(long - short, long / 2)
    return Network(
        latency=short / allreduce_hops(ranks), bandwidth=allreduce_bytes(size, ranks) / sending
    )


def _time_sum(reducer: Reducer, values: int) -> float:
    """Return the slowest rank's median time for a sum of so many values, after a warm-up."""
    message = torch.zeros(values, device=reducer.device)
    timings: list[float] = []
    for _ in range(MAX_SUM_REPEATS):
        began = time.perf_counter()
        reducer.sum(message)
        wait_for_device(reducer.device)
        own_seconds = np.array([time.perf_counter() - began])
        timings.append(reducer.world.max(own_seconds).item())
        if len(timings) > 1 and sum(timings) >= SUM_SECONDS:
            break
    return float(np.median(timings[1:]))
