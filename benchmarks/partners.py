"""Under concept shift, does `fedhenn-hetero` gain by aligning with partners only?

    python benchmarks/partners.py [KEY=VALUE ...]

Each kind of target gets the η that does best on validation data, with a seed of its own.
"""

import sys

from harness import mean_and_spread, run, table


def accuracy(seed: int, *keys: str, method: str = "fedhenn-hetero") -> float:
    results = run("mixed-architectures", f"seed={seed}", f"methods={method}", *keys, *sys.argv[1:])
    return results["methods"][method]["accuracy"]


def row(name: str, partners: bool, etas: list[float], *keys: str) -> list[object]:
    def score(eta: float, seed: int, *more: str) -> float:
        return accuracy(
            seed, f"fed.alignment.partners={partners}", f"fed.alignment.eta={eta}", *keys, *more
        )

    best = (
        max(etas, key=lambda eta: score(eta, 10, "data.evaluate=validation"))
        if etas[1:]
        else etas[0]
    )
    return [name, best, mean_and_spread([score(best, seed) for seed in range(3)])]


if __name__ == "__main__":
    etas = [0.01, 0.1, 1.0]
    rows = [["local", "", mean_and_spread([accuracy(seed, method="local") for seed in range(3)])]]
    rows += [
        row("no alignment", False, [0.0]),
        row("with everyone", False, etas),
        row("with partners", True, etas),
    ]
    rows.append(
        row(
            "with partners, 128 examples at every step",
            True,
            [rows[-1][1]],
            "fed.alignment.batch=128",
            "fed.alignment.every=1",
        )
    )
    table(["Training", "η", "Accuracy"], rows)
