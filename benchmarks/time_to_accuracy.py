"""Time to a fixed accuracy under label shift: `auto`, beside FedAvg in pfl and Flower.

    mpirun -n 2 python benchmarks/time_to_accuracy.py --tune
    python benchmarks/time_to_accuracy.py PYTHON [--seeds 3]

PYTHON is as for fedavg_peers.py. `--tune` searches both methods' settings on validation data;
FedAvg is one algorithm in all three systems, so it is tuned in ours. Loading and scoring are
timed for nobody, and planning counts for `auto`. A peer is charged its median round, without its
start-up. It is also scored with each client's label prior, as `auto` may be.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from contest import CORES, contest, write_task
from harness import command, run, table

from aclmpi.config import load_config

TARGET = 0.45
BASE = {
    "data": {
        "source": "cifar10",
        "clients": 20,
        "samples": 5000,
        "test_samples": 100,
        "split": {"kind": "dirichlet", "alpha": 0.5},
    },
    "model": "small-cnn",
}
STEPS = [25, 50, 100, 150, 200, 300, 400, 600, 800]
# The winners of --tune.
AUTO = ["train.lr=0.05", "train.batch=32"]
FEDAVG = ["fed.share=0.2", "fed.batch=10", "fed.lr=0.05", "fed.momentum=0.5"]
PLAIN_FEDAVG = ["methods=fedavg", "fed.epochs=1", "fed.weight_decay=0"]
EPOCHS = 30


def rounds_of(settings: list[str]) -> str:
    return f"fed.rounds={round(EPOCHS / load_config(BASE, settings).fed.share)}"


def until_reached(results_at: Callable[[str], dict]) -> tuple[float, int]:
    """Seconds and steps of the shortest run that reaches the target. Its rate decays to 0."""
    for steps in STEPS:
        results = results_at(f"train.steps={steps}")
        if results["methods"]["auto"]["accuracy"] >= TARGET:
            return results["seconds"]["plan"] + results["seconds"]["train"], steps
    return np.inf, 0


def tune() -> None:
    def fedavg(settings: list[str]) -> list[str]:
        length = [rounds_of(settings), f"train.evaluations={EPOCHS // 2}"]
        found = run(BASE, "data.evaluate=validation", *PLAIN_FEDAVG, *settings, *length)["methods"][
            "fedavg"
        ]
        done = next((n for n, score in found["curves"]["accuracy"] if score >= TARGET), np.inf)
        best = max(score for _, score in found["curves"]["accuracy"])
        return [
            " ".join(settings),
            f"{found['seconds']['train'] * done / found['rounds']:.1f}",
            f"{best:.1%}",
        ]

    def auto(settings: list[str]) -> list[str]:
        fixed = ["data.evaluate=validation", "methods=auto", *settings]
        seconds, steps = until_reached(lambda steps: run(BASE, *fixed, steps))
        return [" ".join(settings), f"{seconds:.1f}", f"{steps} steps"]

    grid = itertools.product((0.2, 0.5), [(10, 0.05, 0.5), (25, 0.05, 0.9)])
    searches = [
        (
            fedavg,
            [
                [f"fed.share={s}", f"fed.batch={b}", f"fed.lr={lr}", f"fed.momentum={m}"]
                for s, (b, lr, m) in grid
            ],
        ),
        (
            auto,
            [[f"train.lr={lr}", f"train.batch={b}"] for b in (32, 64) for lr in (0.02, 0.05)],
        ),
    ]
    for search, candidates in searches:
        table(["Settings", "Seconds to the target", "Best, or length"], map(search, candidates))


def race(python: str, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (config := folder / "auto.yaml").write_text(
            json.dumps(BASE | {"seed": seed, "methods": "auto"})
        )
        times = {
            "aclmpi, auto": until_reached(
                lambda steps: command(CORES, "run", config, *AUTO, steps)[0]
            )[0]
        }
        settings = [*PLAIN_FEDAVG, *FEDAVG, rounds_of(FEDAVG), f"seed={seed}"]
        write_task(folder, load_config(BASE, settings), tuned=True, bf16=False, target=TARGET)
        for name in ("pfl", "Flower"):
            found = contest(folder, name, python)
            for suffix, key in (("", "rounds"), (" with the label prior", "rounds_with_prior")):
                times[f"{name}, FedAvg{suffix}"] = found["seconds"] * (found[key] or np.inf)
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", default=sys.executable)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if args.tune:
        tune()
    else:
        races = [race(args.python, seed) for seed in range(1, args.seeds + 1)]
        ours = sum(times["aclmpi, auto"] for times in races)
        rows = [
            [
                name,
                ", ".join(f"{t[name]:.1f}" for t in races),
                f"{ours / sum(t[name] for t in races):.2f}",
            ]
            for name in races[0]
        ]
        table(["System", f"Seconds to {TARGET:.0%}, by seed", "Ours over its"], rows)
