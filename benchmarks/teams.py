"""`cifar10-planted` on 1 rank, on 2 ranks, and in one process with 2 threads.

    mpirun -n 2 python benchmarks/teams.py [--turns 3] [--only NAME]
    RATE=1gbit benchmarks/two_hosts.sh python benchmarks/teams.py --cable

Times run from the end of planning to the last stored model, so they include measuring, reading,
scoring and saving. 1 and 2 ranks take turns, and the threads follow the last. All but `centralized`
take fewer steps than the config, which only gives the overheads more weight.
"""

import argparse
from pathlib import Path

from harness import run_on, table, training_seconds

from aclmpi.distributed.world import World

CASES = {
    "4 groups": ["methods=aclmm", "train.steps=250"],
    "3 groups": ["methods=aclmm", "plan.groups=3", "train.steps=250"],
    "personalized": ["methods=personalized", "train.steps=40"],
    "default methods": ["methods=local,centralized,auto", "train.steps=100"],
    "centralized": ["methods=centralized"],
}
CABLE = Path("/sys/class/net/cable/statistics")


def timed(ranks: int, threads: int, *overrides: str) -> float:
    return training_seconds(run_on(ranks, threads, "cifar10-planted", *overrides))


def on_one_host(name: str, turns: int) -> list[str]:
    times = [[timed(ranks, 1, *CASES[name]) for ranks in (1, 2)] for _ in range(turns)]
    threads = timed(1, 2, *CASES[name]) / times[-1][1]
    one, two = (sum(column) / turns for column in zip(*times, strict=True))
    each = sorted(first / 2 / second for first, second in times)
    spread = f"{one / 2 / two:.0%} ({each[0]:.0%}–{each[-1]:.0%})"
    return [name, f"{one:.1f}", f"{two:.1f}", spread, f"{threads:.2f}×"]


def cable_bytes() -> int:
    return sum(int((CABLE / f"{way}_bytes").read_text()) for way in ("rx", "tx"))


def over_the_cable(turns: int) -> None:
    """With `fixed`, both hosts feed every model, so every gradient crosses at every step."""
    alone, found = 0.0, {"auto": [0.0, 0.0], "fixed": [0.0, 0.0]}
    for turn in range(turns):
        alone += timed(1, 1, *CASES["4 groups"]) / turns
        for placement, count in (("auto", turns), ("fixed", 1)):
            if turn < count:
                before = cable_bytes()
                seconds = timed(2, 1, *CASES["4 groups"], f"train.placement={placement}")
                found[placement][0] += seconds / count
                found[placement][1] += (cable_bytes() - before) / count
    rows = [
        [
            name,
            f"{seconds:.1f}",
            f"{alone / 2 / seconds:.0%}",
            f"{sent / 1e6:,.1f}",
            f"{sent / found['fixed'][1]:.2%}",
        ]
        for name, (seconds, sent) in found.items()
    ]
    table(["Placement", "Seconds", "Efficiency", "MB on the cable", "Of fixed"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", action="append", choices=CASES)
    parser.add_argument("--cable", action="store_true")
    args = parser.parse_args()
    if World().size != 2:
        raise SystemExit("Start this on 2 ranks.")
    timed(2, 1, "methods=aclmm", "train.steps=3")  # imports and first allocations
    if args.cable:
        over_the_cable(args.turns)
    else:
        headers = ["Case", "1 rank, s", "2 ranks, s", "Efficiency", "Faster than 2 threads"]
        table(headers, (on_one_host(name, args.turns) for name in args.only or CASES))
