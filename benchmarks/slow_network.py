"""The four groups of `cifar10-planted` on two hosts, with and without `train.compress`.

    RATE=1gbit benchmarks/two_hosts.sh python benchmarks/slow_network.py speed [--turns 2]
    python benchmarks/slow_network.py accuracy [--seeds 3]

Times are those of teams.py. An efficiency is against one rank that compresses nothing. With `fixed`
placement both hosts feed every model, so every gradient crosses the cable at every step. The
accuracy is the same on any number of ranks.
"""

import argparse
from pathlib import Path
from statistics import mean

from harness import run, run_on, table, training_seconds

from aclmpi.distributed.world import World

CABLE = Path("/sys/class/net/cable/statistics")
COMPRESS = "train.compress=4"
FIXED = "train.placement=fixed"
STEPS_BY_BATCH = {32: 250, 256: 50}
LAUNCHES = {"auto": [], "fixed": [FIXED], "fixed, compressed": [FIXED, COMPRESS]}


def timed(ranks: int, *overrides: str) -> tuple[float, int]:
    """Return the seconds of training, and the bytes on the cable in the whole run."""
    before = cable_bytes()
    results = run_on(ranks, 1, "cifar10-planted", "methods=aclmm", *overrides)
    return training_seconds(results), cable_bytes() - before


def cable_bytes() -> int:
    return sum(int((CABLE / f"{way}_bytes").read_text()) for way in ("rx", "tx"))


def speed_rows(batch: int, launches: list[str], turns: int) -> list[list[str]]:
    keys = [f"train.batch={batch}", f"train.steps={STEPS_BY_BATCH[batch]}"]
    alone = []
    found = {name: [] for name in launches}
    for _ in range(turns):
        alone.append(timed(1, *keys)[0])
        for name in launches:
            found[name].append(timed(2, *keys, *LAUNCHES[name]))

    rows = [[str(batch), "one rank", f"{mean(alone):.1f}", "", ""]]
    for name, runs in found.items():
        seconds, sent = zip(*runs, strict=True)
        each = sorted(one / 2 / two for one, two in zip(alone, seconds, strict=True))
        efficiency = f"{mean(alone) / 2 / mean(seconds):.0%} ({each[0]:.0%}–{each[-1]:.0%})"
        cells = [f"{mean(seconds):.1f}", efficiency, f"{mean(sent) / 1e6:,.1f}"]
        rows.append([str(batch), name, *cells])
    return rows


def speed(args: argparse.Namespace) -> None:
    if World().size != 2:
        raise SystemExit("Start this with two_hosts.sh.")
    timed(2, "train.steps=3", FIXED, COMPRESS)  # imports and first allocations
    rows = (row for batch in args.batches for row in speed_rows(batch, args.only, args.turns))
    table(["Batch", "Placement", "Seconds", "Efficiency", "MB on the cable"], rows)


def accuracy(args: argparse.Namespace) -> None:
    def row(name: str, *overrides: str) -> list[str]:
        accuracies = []
        for seed in range(args.seeds):
            results = run("cifar10-planted", "methods=aclmm", f"seed={seed}", *overrides)
            accuracies.append(100 * results["methods"]["aclmm"]["accuracy"])
        return [name, f"{mean(accuracies):.2f}", ", ".join(f"{each:.2f}" for each in accuracies)]

    cases = {"Whole gradients": [], "Compressed": [COMPRESS]}
    table(["", "Accuracy, %", "By seed"], (row(name, *keys) for name, keys in cases.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=LAUNCHES, default=list(LAUNCHES))
    parser.add_argument(
        "--batches", nargs="+", type=int, choices=STEPS_BY_BATCH, default=list(STEPS_BY_BATCH)
    )
    args = parser.parse_args()
    {"speed": speed, "accuracy": accuracy}[args.what](args)
