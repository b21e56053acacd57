"""Ding & Wang's claim on MNIST with planted groups, as a mean of 3 seeds.

mpirun -n 2 python benchmarks/mnist_planted.py [KEY=VALUE ...]
"""

import sys

from harness import percent, run, table

PLANTED = [0, 0, 0, 1, 1, 1, 2, 2, 2, 2]

if __name__ == "__main__":
    runs = [run("mnist-planted", f"seed={seed}", *sys.argv[1:])["methods"] for seed in range(3)]
    table(
        ["Method", "Models", "Accuracy", "Planted groups found"],
        [
            (
                name,
                method["models"],
                percent([found[name]["accuracy"] for found in runs]),
                f"{sum(found[name]['groups'] == PLANTED for found in runs)} of 3",
            )
            for name, method in runs[0].items()
        ],
    )
