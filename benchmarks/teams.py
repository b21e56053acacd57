"""`cifar10-planted` on 1 rank, on 2 ranks, and in one process with 2 threads.

    mpirun -n 2 python benchmarks/teams.py [--turns 3] [--only NAME]

Times run from the end of planning to the last stored model, so they include measuring, reading,
scoring and saving. 1 and 2 ranks take turns, and the threads follow the last. All but `centralized`
take fewer steps than the config, which only gives the overheads more weight.
"""

import argparse

from harness import run_on, table, training_seconds

from aclmpi.distributed.world import World

CASES = {
    "4 groups": ["methods=aclmm", "train.steps=250"],
    "3 groups": ["methods=aclmm", "plan.groups=3", "train.steps=250"],
    "personalized": ["methods=personalized", "train.steps=40"],
    "default methods": ["methods=local,centralized,auto", "train.steps=100"],
    "centralized": ["methods=centralized"],
}


def timed(ranks: int, threads: int, *overrides: str) -> float:
    return training_seconds(run_on(ranks, threads, "cifar10-planted", *overrides))


def on_one_host(name: str, turns: int) -> list[str]:
    times = [[timed(ranks, 1, *CASES[name]) for ranks in (1, 2)] for _ in range(turns)]
    threads = timed(1, 2, *CASES[name]) / times[-1][1]
    one, two = (sum(column) / turns for column in zip(*times, strict=True))
    each = sorted(first / 2 / second for first, second in times)
    spread = f"{one / 2 / two:.0%} ({each[0]:.0%}–{each[-1]:.0%})"
    return [name, f"{one:.1f}", f"{two:.1f}", spread, f"{threads:.2f}×"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", action="append", choices=CASES)
    args = parser.parse_args()
    if World().size != 2:
        raise SystemExit("Start this on 2 ranks.")
    timed(2, 1, "methods=aclmm", "train.steps=3")  # imports and first allocations
    headers = ["Case", "1 rank, s", "2 ranks, s", "Efficiency", "Faster than 2 threads"]
    table(headers, (on_one_host(name, args.turns) for name in args.only or CASES))
