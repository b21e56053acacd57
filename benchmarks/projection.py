"""What one process projects for 64 groups of the CIFAR-10 CNN, beside real runs on 2 and 8 ranks.

    python benchmarks/projection.py [--turns 4]

The 8 ranks may outnumber the cores, so only their work, bytes and memory are compared. They need
Open MPI (`mpirun.openmpi`), whose monitor counts the bytes that really pass between ranks.
"""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
from harness import CONFIGS, command, table, training_seconds

from aclmpi.app.console import Console
from aclmpi.app.estimating.projection import MEASURING_SECONDS, measure_disk, project
from aclmpi.app.running.preparation import Request, prepare_run
from aclmpi.config import load_config
from aclmpi.distributed.world import World
from aclmpi.engine.scheduling.forecast import Forecast
from aclmpi.engine.scheduling.measuring import measure
from aclmpi.methods.jobs import make_plans

CONFIG = CONFIGS / "cifar10-planted.yaml"
GROUPS = [
    *("data.clients=320", "data.samples=40000", "data.split=iid", "methods=true-groups"),
    "data.shift={kind: permutation, groups: 64}",
]
OPEN_MPI = {
    "MPI4PY_LIBMPI": "libmpi.so.40",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_pml_monitoring_enable": "1",
    "OMPI_MCA_pml_monitoring_enable_output": "3",
}


def projected(counts: list[int], *overrides: str) -> dict[int, Forecast]:
    config = load_config(CONFIG, overrides)
    with (
        prepare_run(config, World(), Console(False), Request(threads=1)) as setup,
        tempfile.TemporaryDirectory() as scratch,
    ):
        workload = setup.workload(make_plans(setup.statistics(lambda _: None)))
        costs = measure(workload, setup.data, setup.everyone, max(counts), MEASURING_SECONDS)
        disk = measure_disk(Path(scratch))
        return {count: project(workload, count, costs, disk).forecast for count in counts}


def speed_ups() -> None:
    found = projected([1, 2, 8, 16, 32, 64, 128], *GROUPS)
    rows = [
        [
            n,
            f"{f.seconds:,.0f}",
            f"{found[1].seconds / f.seconds:.1f}×",
            f"{f.model_bytes.max() / 2**20:.1f}",
        ]
        for n, f in found.items()
    ]
    table(["Ranks", "Projected seconds", "Speed-up", "Models, MiB a rank"], rows)


def on_two_ranks(name: str, turns: int, *overrides: str) -> list[str]:
    pairs = [
        (
            projected([2], *overrides)[2].seconds,
            training_seconds(command(2, "run", CONFIG, *overrides)[0]),
        )
        for _ in range(turns)
    ]
    (ahead, real), errors = np.mean(pairs, 0), [ahead / real - 1 for ahead, real in pairs]
    spread = f"{ahead / real - 1:+.0%} ({min(errors):+.0%} to {max(errors):+.0%})"
    return [name, f"{ahead:.1f}", f"{real:.1f}", spread]


def on_eight_ranks(name: str, *overrides: str) -> list[str]:
    ahead = projected([8], *overrides)[8]
    with tempfile.TemporaryDirectory() as scratch:
        variables = OPEN_MPI | {"OMPI_MCA_pml_monitoring_filename": f"{scratch}/sent"}
        results, _ = command(
            8, "run", CONFIG, *overrides, launcher="mpirun.openmpi", variables=variables
        )
        logs = [Path(scratch, f"sent.{rank}.prof").read_text() for rank in range(8)]
    lines = (re.findall(r"^[EI]\t\d+\t\d+\t(\d+) bytes", log, re.M) for log in logs)
    seen = np.array([sum(map(int, sizes)) for sizes in lines])
    used = {
        key: np.array([rank[key] for rank in results["schedule"]["ranks"]])
        for key in ("examples", "bytes_sent", "model_bytes")
    }

    def worst(expected: np.ndarray, real: np.ndarray) -> str:
        return f"{np.abs(expected - real).max() / real.mean():.1%}"

    errors = [worst(getattr(ahead, key), real) for key, real in used.items()]
    return [name, *errors, *(f"{sent.sum() / 1e6:,.0f}" for sent in (ahead.bytes_sent, seen))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4)
    turns = parser.parse_args().turns
    speed_ups()
    short = [*GROUPS, "train.steps=10"]
    timed = {
        "64 groups, 10 steps": short,
        "centralized": ["methods=centralized", "train.steps=300"],
    }
    table(
        ["On 2 ranks", "Projected, s", "Measured, s", "Error"],
        (on_two_ranks(name, turns, *overrides) for name, overrides in timed.items()),
    )
    fixed = ["methods=true-groups", "train.placement=fixed", "train.steps=40"]
    counted = {"64 groups, 10 steps": short, "4 groups, fixed, 40 steps": fixed}
    table(
        ["On 8 ranks", "Examples", "Bytes", "Model memory", "Projected MB", "Open MPI's count"],
        (on_eight_ranks(name, *overrides) for name, overrides in counted.items()),
    )
