"""Three architectures: `auto` beside training alone and heterogeneous FedHeNN, over 3 seeds.

    python benchmarks/mixed.py [KEY=VALUE ...]

FedHeNN's η, and whether it aligns with partners only, are chosen on validation data with a seed of
their own; so is the label prior, for it and for `local`.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import mean_and_spread, run_in, table

from aclmpi.storage.stored import StoredRun

SHIFTS = {"Concept": [], "Label": ["data.shift=none", "data.split=dirichlet"]}
HENN = "fedhenn-hetero"


def scores(method: str, *keys: str) -> list[float]:
    """The mean over all clients, and over those of each architecture."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        found = run_in(out, "mixed-architectures", f"methods={method}", *keys, *sys.argv[1:])
        kinds = np.array(StoredRun(out).record["architectures"])
    each = np.array(found["methods"][method]["per_client"])
    return [each.mean(), *(each[kinds == kind].mean() for kind in range(3))]


def tuned(method: str, shift: list[str]) -> list[str]:
    def best(settings: list[list[str]]) -> list[str]:
        held = ["seed=10", "data.evaluate=validation", *shift]
        return max(settings, key=lambda keys: scores(method, *held, *keys)[0])

    if method not in ("local", HENN):
        return []
    prior = best([[f"train.label_prior={on}"] for on in (False, True)])
    if method == "local":
        return prior
    grid = [(0, False), *itertools.product((0.01, 0.1, 1), (False, True))]
    return best(
        [[*prior, f"fed.alignment.eta={e}", f"fed.alignment.partners={p}"] for e, p in grid]
    )


def row(name: str, method: str) -> list[str]:
    keys = tuned(method, SHIFTS[name])
    found = [scores(method, f"seed={seed}", *SHIFTS[name], *keys) for seed in range(3)]
    return [name, method, *map(mean_and_spread, zip(*found, strict=True)), " ".join(keys)]


if __name__ == "__main__":
    pairs = itertools.product(SHIFTS, ("local", HENN, "aclmm", "aclc", "auto"))
    table(
        ["Shift", "Method", "All", "64", "128, 32", "32", "Chosen"], itertools.starmap(row, pairs)
    )
