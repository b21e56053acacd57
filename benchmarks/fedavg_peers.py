"""A FedAvg round in aclmpi, pfl-research and Flower, on pfl's CIFAR-10 benchmark.

    python benchmarks/fedavg_peers.py PYTHON [--model mlp] [--tuned] [--bf16] [--rounds 26]

PYTHON is an interpreter with `pfl`, `flwr[simulation]` and the same PyTorch. All three get the
same clients, first weights and cores. Ray listens on every interface, so on a shared machine run
this in a network namespace of its own.
"""

import argparse
import tempfile
from pathlib import Path

from contest import contest, write_task
from harness import CONFIGS, table

from aclmpi.config import load_config

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--model", choices=["pfl-cnn", "mlp"], default="pfl-cnn")
    parser.add_argument("--rounds", type=int, default=26)
    parser.add_argument("--cohort", type=int, default=50)
    parser.add_argument("--tuned", action="store_true", help="give the peers our model layout")
    parser.add_argument("--bf16", action="store_true", help="even where it is emulated")
    args = parser.parse_args()
    overrides = [f"model={args.model}", f"fed.share={args.cohort / 1000}", "data.test_samples=5"]
    config = load_config(CONFIGS / "pfl-cifar10.yaml", [*overrides, f"fed.rounds={args.rounds}"])
    with tempfile.TemporaryDirectory() as scratch:
        write_task(folder := Path(scratch), config, tuned=args.tuned, bf16=args.bf16, target=None)
        found = {name: contest(folder, name, args.python) for name in ("aclmpi", "pfl", "Flower")}
    ours = found["aclmpi"]["seconds"]
    rows = [
        (k, f"{r['seconds']:.3f}", f"{r['seconds'] / ours:.2f}×", f"{r['accuracy']:.1%}")
        for k, r in found.items()
    ]
    table(["System", "Seconds a round", "Against aclmpi", "Accuracy"], rows)
