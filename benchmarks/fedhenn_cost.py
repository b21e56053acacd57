"""A FedHeNN round beside a FedAvg round at the default settings, and memory with 500 clients.

python benchmarks/fedhenn_cost.py
"""

import itertools
from collections.abc import Callable

import numpy as np
import psutil
from harness import CONFIGS, race, table

from aclmpi.methods import IN_ROUNDS
from aclmpi.planning.plan import by_size
from aclmpi.config import load_config
from aclmpi.app.console import Console
from aclmpi.distributed.world import World
from aclmpi.app.preparation import prepared
from aclmpi.engine.data import Bench
from aclmpi.engine.rounds import RoundMethod, play_round
from aclmpi.engine.stepwise import Job


def method_for(bench: Bench, name: str) -> RoundMethod:
    groups = np.arange(len(bench.federation.names))
    return IN_ROUNDS[name](
        bench, Job(name, groups, by_size(groups, bench.federation.sizes), 100, 0.01)
    )


def rounds(bench: Bench, name: str) -> Callable[[], float]:
    """With one client a round, which also bears the whole cost of the round's target."""
    method, counter = method_for(bench, name), itertools.count()
    return lambda: play_round(method, next(counter), np.array([0]))


def memory(bench: Bench) -> list[str]:
    method, process = method_for(bench, "fedhenn"), psutil.Process()
    play_round(method, 0, np.arange(10))
    method.personal.clear()
    before = process.memory_info().rss
    for number, drawn in enumerate(np.arange(500).reshape(10, 50)):
        play_round(method, number, drawn)
    needed = 500 * method.shared[0].nbytes
    return [f"{size / 2**20:.0f}" for size in (needed, process.memory_info().rss - before)]


if __name__ == "__main__":
    path = CONFIGS / "fedhenn-cifar10.yaml"
    small = ["data.clients=500", "data.samples=2000", "fed.epochs=1", "fed.alignment.size=100"]
    with prepared(load_config(path, small), World(), Console(False), 1) as bench:
        table(["500 personal models, MiB", "Growth of the process, MiB"], [memory(bench)])
    with prepared(load_config(path), World(), Console(False), 1) as bench:
        times = race(
            {name: rounds(bench, name) for name in ("fedavg", "fedhenn", "fedhenn-hetero")}, 1, 1
        )
    rows = [(name, f"{t:.1f}", f"{t / times['fedavg']:.2f}×") for name, t in times.items()]
    table(["Method", "Seconds a client", "Against FedAvg"], rows)
