"""FedAvg on arrays of four times `data.memory`, beside the same run with all of them in memory.

    python benchmarks/memory_budget.py [--budget 512] [--turns 2] [--ranks 1] [--models NAME ...]

The budget is in MiB, and each rank has four times that, as random images of 32 × 32 × 3 floats. A
run on a few examples shows what the libraries and the model take. `auto` runs last.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from harness import ENVIRONMENT, measured, say, table
from safetensors.numpy import load_file

MIB = 2**20
SHAPE = (32, 32, 3)
CLASSES = 10
CLIENT_SIZES = (500, 100)  # for training and for testing
# By model: the rounds, of a tenth of the clients each. The MLP's go twice through all examples.
ROUNDS = {"mlp": 20, "small-cnn": 5}


@dataclass(frozen=True, kw_only=True)
class Run:
    seconds: float  # of the whole job
    training_seconds: float
    peak: float  # of the largest rank, in MiB
    folder: Path


def write_clients(folder: Path, count: int) -> None:
    """Write clients in two groups, which name the classes differently."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    patterns = 0.2 * rng.standard_normal((CLASSES, *SHAPE), np.float32)
    for client in range(count):
        arrays = {}
        for part, size in zip(("train", "test"), CLIENT_SIZES, strict=True):
            classes = rng.integers(CLASSES, size=size)
            arrays[f"x_{part}"] = patterns[classes] + rng.random((size, *SHAPE), np.float32)
            arrays[f"y_{part}"] = (classes + client % 2) % CLASSES
        np.savez(folder / f"{client}.npz", **arrays)


def run(clients: Path, ranks: int, *overrides: str) -> Run:
    folder = Path(tempfile.mkdtemp(dir=clients.parent))
    config = {"data": {"source": "arrays", "path": str(clients)}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    words = ["mpirun", "-n", str(ranks), sys.executable, "-m", "aclmpi", "run", "config.yaml"]
    began = time.perf_counter()
    process = subprocess.Popen(
        [*words, *overrides, "--out", "run"],
        cwd=folder,
        env=ENVIRONMENT | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
    )
    peak = measured(process) / MIB
    seconds = time.perf_counter() - began
    phases = json.loads((folder / "run/results.json").read_text())["seconds"]
    return Run(seconds=seconds, training_seconds=phases["train"], peak=peak, folder=folder / "run")


def largest_difference(one: Run, other: Run) -> float:
    first, second = (
        load_file(each.folder / "models/fedavg/0.safetensors") for each in (one, other)
    )
    return max(float(np.abs(first[name] - second[name]).max()) for name in first)


def compare(model: str, clients: Path, few: Path, args: argparse.Namespace) -> list[str]:
    keys = ["methods=fedavg", f"model={model}", "fed.epochs=1", "fed.batch=32"]
    base = run(few, args.ranks, *keys, "fed.rounds=2", "fed.share=1").peak
    keys += [f"fed.rounds={ROUNDS[model]}", "fed.share=0.1"]
    in_memory, spooled = [], []
    for _ in range(args.turns):
        in_memory.append(run(clients, args.ranks, *keys, "data.memory=1TiB"))
        spooled.append(run(clients, args.ranks, *keys, f"data.memory={args.budget}MiB"))

    cells = [model]
    for field in ("seconds", "training_seconds"):
        whole, part = (
            statistics.mean(getattr(each, field) for each in runs) for runs in (in_memory, spooled)
        )
        cells.append(f"{whole:.1f}, {part:.1f}: {part / whole:.2f}×")
    peaks = [max(each.peak for each in runs) - base for runs in (in_memory, spooled)]
    difference = largest_difference(in_memory[0], spooled[0])
    return [*cells, f"{base:,.0f}", f"{peaks[0]:,.0f}, {peaks[1]:,.0f}", f"{difference:g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=512)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--models", nargs="*", choices=ROUNDS, default=list(ROUNDS))
    args = parser.parse_args()
    client_bytes = 4 * np.prod(SHAPE) * sum(CLIENT_SIZES)
    count = -(-4 * args.budget * MIB * args.ranks // client_bytes)

    with tempfile.TemporaryDirectory() as scratch:
        write_clients(clients := Path(scratch, "clients"), count)
        write_clients(few := Path(scratch, "few"), 2 * args.ranks)
        say(f"{count} clients, {count * client_bytes / MIB:,.0f} MiB. In memory, then spooled:")
        headers = ["Model", "Whole job, s", "Training, s", "Base, MiB", "Above it", "Difference"]
        table(headers, (compare(model, clients, few, args) for model in args.models))

        keys = ["methods=auto", "model=small-cnn", "train.steps=200"]
        base = run(few, args.ranks, *keys).peak
        auto = run(clients, args.ranks, *keys, f"data.memory={args.budget}MiB")
        results = json.loads((auto.folder / "results.json").read_text())["methods"]["auto"]
        say(
            f"auto: {auto.seconds:.1f} s, {auto.peak - base:,.0f} MiB above {base:,.0f}, "
            f"{results['models']} models, accuracy {results['accuracy']:.3f}"
        )


if __name__ == "__main__":
    main()
