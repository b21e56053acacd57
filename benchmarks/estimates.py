"""The time and memory that `aclmpi plan` estimates, beside those of the run.

    python benchmarks/estimates.py [RANKS]

The long configs are cut to about a minute.
"""

import sys

from harness import CONFIGS, command, table

CASES = {
    "default": [],
    "eight-shifts": [],
    "mnist-planted": ["train.steps=40"],
    "cifar10-planted": ["train.steps=25"],
    "pfl-cifar10": ["fed.rounds=12"],
    "fedhenn-cifar10": ["fed.rounds=1", "fed.epochs=2", "train.steps=10"],
}


def compared(name: str, ranks: int) -> list[str]:
    arguments = (CONFIGS / f"{name}.yaml", *CASES[name])
    ahead = command(ranks, "plan", *arguments)[0]["estimate"]["as_launched"]
    results, peak = command(ranks, "run", *arguments)
    cells = [" ".join([name, *CASES[name]])]
    for expected, real in (
        (ahead["seconds"], results["seconds"]["total"]),
        (ahead["memory_bytes"] / 2**20, peak / 2**20),
    ):
        cells += [f"{expected:,.1f}", f"{real:,.1f}", f"{expected / real - 1:+.0%}"]
    return cells


if __name__ == "__main__":
    ranks = int(sys.argv[1]) if len(sys.argv) > 1 else 2
    headers = ["Config", "Estimate, s", "Run, s", "Error", "Estimate, MiB", "Run, MiB", "Error"]
    table(headers, (compared(name, ranks) for name in CASES))
