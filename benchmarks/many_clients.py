"""Planning for many clients: the large planner against the SDP, and time and memory at 10,000.

python benchmarks/many_clients.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import measured, table

from aclmpi import optimal_weights
from aclmpi.planning.grouping.aclmm import group_by_sdp, group_without_sdp
from aclmpi.planning.statistics.divergences import label_js


def instance(clients: int, capacity: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    mixes = rng.dirichlet([0.5] * 10, clients)
    counts = np.array([rng.multinomial(rng.integers(50, 300), mix) for mix in mixes])
    return optimal_weights(label_js(counts, counts), counts.sum(1), capacity), counts.sum(1)


def against_the_sdp(clients: int, capacity: float, count: int | None) -> list[object]:
    ratios, seconds = [], []
    for seed in range(3):
        weights, sizes = instance(clients, capacity, seed)
        began = time.perf_counter()
        sdp = group_by_sdp(weights, sizes, count=count, solver="scs", rng=np.random.default_rng(0))
        between = time.perf_counter()
        large = group_without_sdp(weights, sizes, count=count, rng=np.random.default_rng(0))
        seconds.append((between - began, time.perf_counter() - between))
        ratios.append(large.details["modularity"] / sdp.details["modularity"])
    times = (f"{value:.2f}" for value in np.mean(seconds, 0))
    return [
        clients,
        capacity,
        count or "auto",
        *times,
        f"{np.mean(ratios):.2%}",
        f"{min(ratios):.2%}",
    ]


def command(clients: int, method: str) -> list[object]:
    """Fashion-MNIST, up to 30 examples a client, in a Dirichlet split with two rotations."""
    data = {"source": "fashion-mnist", "clients": clients, "samples": min(30 * clients, 60_000)}
    data |= {"split": "dirichlet", "shift": {"kind": "rotation", "angles": [0, 90]}}
    with tempfile.TemporaryDirectory() as scratch:
        config, out = Path(scratch, "config.yaml"), Path(scratch, "plan")
        config.write_text(json.dumps({"data": data, "methods": [method]}))
        plan = ["mpirun", "-n", "2", sys.executable, "-m", "aclmpi", "plan", config, "--out", out]
        peak = measured(subprocess.Popen(plan, stdout=subprocess.DEVNULL))
        results = json.loads((out / "results.json").read_text())
    return [
        f"{clients:,}",
        method,
        results["methods"][method]["models"],
        f"{results['seconds']['plan']:.1f}",
        f"{peak / 2**30:.1f}",
    ]


if __name__ == "__main__":
    cases = [(50, 3, None), (50, 12, 4), (100, 6, None), (100, 12, 7), (200, 6, None)]
    headers = ["Clients", "λ", "Groups", "SDP, s", "Large, s", "Modularity, mean", "Lowest"]
    table(headers, (against_the_sdp(*case) for case in cases))
    runs = [(200, "aclmm"), (2000, "aclmm"), (2000, "auto"), (10_000, "aclmm"), (10_000, "auto")]
    table(
        ["Clients", "Method", "Groups", "Planning, s", "Largest rank, GiB"],
        (command(*r) for r in runs),
    )
