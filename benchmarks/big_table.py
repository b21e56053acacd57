"""Time and memory for loading and checking a CSV file, on one rank and on two.

    python benchmarks/big_table.py [--rows 1000000] [--turns 3] [--label y] [--earlier CHECKOUT]

The label `y` has two classes, and `x0` is a number. `--earlier` loads the file with another
checkout of aclmpi too, on one rank.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import ENVIRONMENT, measured, say, table

CHECKOUT = Path(__file__).resolve().parent.parent


def write(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    columns = {
        "id": np.arange(rows),
        "site": rng.integers(50, size=rows),
        "y": rng.choice(["ill", "well"], rows),
    }
    columns |= {f"x{i}": rng.standard_normal(rows).round(4) for i in range(8)}
    columns |= {f"c{i}": rng.choice(["red", "green", "blue", ""], rows) for i in range(4)}
    pd.DataFrame(columns).to_csv(path, index=False)


def load(path: Path, label: str) -> None:
    """Print the seconds until a run would be ready to plan. Every rank must call it."""
    import aclmpi.data.table  # noqa: F401
    from aclmpi.app.console import Console
    from aclmpi.app.running.preparation import prepare_run
    from aclmpi.config import load_config
    from aclmpi.distributed.world import World

    config = load_config({"data": {"path": str(path), "label": label, "client": "site"}})
    world = World()
    world.rest()
    began = time.perf_counter()
    with prepare_run(config, world, Console.silent()):
        world.rest()
        say(str(time.perf_counter() - began))


def measure(path: Path, label: str, *, ranks: int, checkout: Path) -> tuple[float, int]:
    """Return the seconds of loading with one thread a rank, and the largest rank's peak bytes."""
    words = ["mpirun", "-n", ranks, sys.executable, __file__, "--load", path, "--label", label]
    environment = ENVIRONMENT | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(checkout)}
    process = subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, env=environment)
    peak = measured(process)
    return float(process.stdout.read()), peak


def compare(args: argparse.Namespace) -> None:
    launches = {"1 rank": (1, CHECKOUT), "2 ranks": (2, CHECKOUT)}
    if args.earlier:
        launches["Earlier, 1 rank"] = (1, args.earlier)
    seconds = {name: [] for name in launches}
    peaks = {}
    with tempfile.TemporaryDirectory() as scratch:
        write(path := Path(scratch, "t.csv"), args.rows)
        for _ in range(args.turns):
            for name, (ranks, checkout) in launches.items():
                spent, peaks[name] = measure(path, args.label, ranks=ranks, checkout=checkout)
                seconds[name].append(spent)

    rows = []
    for name, own in seconds.items():
        speed_up = statistics.mean(seconds["1 rank"]) / statistics.mean(own)
        spread = f"{statistics.mean(own):.1f} ({min(own):.1f}–{max(own):.1f})"
        rows.append([name, spread, f"{speed_up:.2f}×", f"{peaks[name] / 2**20:,.0f}"])
    table(["Launch", "Seconds", "Faster than 1 rank", "Largest rank, MiB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--label", default="y")
    parser.add_argument("--earlier", type=Path)
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.load:
        load(args.load, args.label)
    else:
        compare(args)
