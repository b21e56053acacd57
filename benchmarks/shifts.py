"""`auto` against every other method under eight shifts, as means of 3 seeds.

    python benchmarks/shifts.py [KEY=VALUE ...]

Each other method runs with and without the label prior, and its better mean is shown († marks
the prior). That choice is made on the test scores, so it favours the others.
"""

import statistics
import sys

from harness import run, table

SHIFTS = {
    "none": ("iid", "none"),
    "Dirichlet 0.5": ("dirichlet", "none"),
    "3 classes each": ("classes", "none"),
    "rotation": ("iid", "rotation"),
    "permuted labels": ("iid", "permutation"),
    "Dirichlet + rotation": ("dirichlet", "rotation"),
    "Dirichlet + permuted": ("dirichlet", "permutation"),
    "3 classes + rotation": ("classes", "rotation"),
}
OTHERS = ["local", "centralized", "finetuned", "personalized", "aclmm", "true-groups"]


def row(name: str, split: str, shift: str) -> list[str]:
    others = OTHERS if shift != "none" else OTHERS[:-1]
    means = {}
    for prior, methods in ((False, [*others, "auto"]), (True, others)):
        keys = [f"data.split={split}", f"data.shift={shift}", f"train.label_prior={prior}"]
        keys += [f"methods={','.join(methods)}", *sys.argv[1:]]
        runs = [run("eight-shifts", f"seed={seed}", *keys)["methods"] for seed in range(3)]
        for method in methods:
            means[method, prior] = 100 * statistics.mean(r[method]["accuracy"] for r in runs)
    best = {m: max((means[m, prior], prior) for prior in (False, True)) for m in others}
    cells = [f"{best[m][0]:.1f}{'†' * best[m][1]}" if m in best else "" for m in OTHERS]
    auto = means["auto", False]
    return [name, *cells, f"**{auto:.1f}**", f"{auto - max(best.values())[0]:+.1f}"]


if __name__ == "__main__":
    table(["Shift", *OTHERS, "auto", "To the best"], (row(k, *v) for k, v in SHIFTS.items()))
