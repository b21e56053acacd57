"""FedCollab's settings (Bao et al., ICML 2023).

    python benchmarks/fedcollab.py label|feature [--seeds 3] [KEY=VALUE ...]

"Lose" counts the clients, over all seeds, whose paired 95% interval against `local` is below 0.
"""

import argparse

import numpy as np
from harness import mean_and_spread, run, say, table


def row(name: str, runs: list[dict]) -> list[object]:
    found = [r["methods"][name] for r in runs]
    gains = [r["gains"][name] for r in runs]
    return [
        name,
        "/".join(str(method["models"]) for method in found),
        mean_and_spread([method["accuracy"] for method in found]),
        f"{np.mean([g.gain > 0 for g in gains]):.0%}",
        sum((g.high < 0).sum() for g in gains),
        f"{100 * min(g.gain.min() for g in gains):+.1f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shift", choices=["label", "feature"])
    parser.add_argument("--seeds", type=int, default=3)
    args, overrides = parser.parse_known_args()
    runs = [run(f"fedcollab-{args.shift}", f"seed={s}", *overrides) for s in range(args.seeds)]
    headers = ["Method", "Models", "Accuracy", "Gain", "Lose", "Worst gain"]
    table(headers, (row(name, runs) for name in runs[0]["methods"]))
    choosing = np.mean([r["seconds"]["plan"] for r in runs])
    training = np.mean([r["methods"]["auto"]["seconds"]["train"] for r in runs])
    say(f"auto: {choosing:.1f} s to choose, {training:.0f} s to train its groups")
