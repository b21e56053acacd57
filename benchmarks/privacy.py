"""Untuned private runs: their accuracy, their groups, and the cost of a step.

    python benchmarks/privacy.py accuracy FOLDER [--runs 10] [--plot FILE]
    python benchmarks/privacy.py groups [--runs 10]
    python benchmarks/privacy.py step

FOLDER has school.csv.gz and heart-flamby.csv. The published figures take the inputs' scales as
public, and so does `from-data`; with a declared schema, they are paid for from the budget too.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from harness import race, run, table

from aclmpi.config import ModelConfig
from aclmpi.models import build_model

EPSILONS = (0.3, 1, 3, 6)
# What a cardiologist could say without the file.
HEART = {"age": [18, 90], "trestbps": [80, 220], "chol": [0, 600], "thalach": [50, 220]}
HEART |= {"oldpeak": [-3, 7]} | {name: [0, 1] for name in ("sex", "fbs", "exang", "disease")}

Trial = Callable[[float | None, int], float]


def auto(config: dict[str, Any], privacy: dict[str, Any], epsilon: float | None, seed: int) -> dict:
    keys = {"seed": seed, "methods": ["auto"]}
    keys |= {"privacy": privacy | {"epsilon": epsilon}} if epsilon else {}
    return run(config | keys)["methods"]["auto"]


def trials(folder: Path) -> dict[str, dict[str, Trial]]:
    school = {"path": str(folder / "school.csv.gz"), "label": "score", "client": "school"}
    heart = {"path": str(folder / "heart-flamby.csv"), "label": "disease", "client": "hospital"}
    kinds = pd.read_csv(heart["path"])[["cp", "restecg"]]
    marks = {f"x{i}": [0, 100 if i in (4, 5) else 1] for i in range(1, 28)} | {"score": [1, 70]}
    known = HEART | {name: sorted(set(values)) for name, values in kinds.items()}

    def error(schema: object, *trial: Any) -> float:
        config = {"data": school | {"test_share": 0.2}}
        found = auto(config, {"delta": 1e-3, "schema": schema}, *trial)
        return (found["metrics"]["rmse"]["pooled"] / 69) ** 2

    def accuracy(schema: object, *trial: Any) -> float:
        config = {"data": heart | {"test_column": "split"}}
        return auto(config, {"delta": 1e-4, "schema": schema}, *trial)["accuracy"]

    def images(epsilon: float | None, _: int) -> float:
        keys = [f"privacy.epsilon={epsilon}"] if epsilon else []
        return run("cifar10-backbone", "methods=auto", *keys)["methods"]["auto"]["accuracy"]

    return {
        "school, mean squared error": {
            "from-data": partial(error, "from-data"),
            "declared": partial(error, marks),
        },
        "heart-flamby, accuracy": {
            "from-data": partial(accuracy, "from-data"),
            "declared": partial(accuracy, known),
        },
        "CIFAR-10 on a backbone, accuracy": {"declared": images},
    }


def accuracy(folder: Path, runs: int, plot: Path | None) -> None:
    from matplotlib.figure import Figure

    figure, rows = Figure((10, 3), layout="constrained"), []
    for axes, (title, schemas) in zip(figure.subplots(1, 3), trials(folder).items(), strict=True):
        plain = statistics.mean(schemas["declared"](None, seed) for seed in range(min(runs, 3)))
        axes.axhline(plain, color="grey", linestyle=":", label="no privacy")
        for schema, trial in schemas.items():
            count = (
                min(runs, 3) if "CIFAR" in title else runs
            )  # of one split, so they differ little
            found = np.array([[trial(e, seed) for seed in range(count)] for e in EPSILONS])
            means, spreads = found.mean(1), found.std(1, ddof=1)
            axes.errorbar(EPSILONS, means, spreads, marker="o", capsize=3, label=schema)
            digits = 4 if plain < 0.1 else 3
            cells = (
                f"{m:.{digits}f} ± {s:.{digits}f}" for m, s in zip(means, spreads, strict=True)
            )
            rows.append([title, schema, *cells, f"{plain:.{digits}f}"])
        axes.set(title=title, xlabel="ε", xscale="log")
        axes.set_xticks(EPSILONS, map(str, EPSILONS))
        axes.minorticks_off()
        axes.legend(frameon=False)
    table(["Data", "Schema", *(f"ε = {e}" for e in EPSILONS), "No privacy"], rows)
    if plot:
        figure.savefig(plot, metadata={"Date": None})


def groups(runs: int) -> None:
    data = {"source": "fashion-mnist", "clients": 18, "samples": 18_000, "sizes": 30}
    data["shift"] = {"kind": "permutation", "groups": 3}
    found = [auto({"data": data}, {}, 3, seed) for seed in range(runs)]
    exact = sum(each["groups"] == [i // 6 for i in range(18)] for each in found)
    mean = statistics.mean(each["accuracy"] for each in found)
    table(["Grouped exactly", "Accuracy"], [[f"{exact} of {runs}", f"{mean:.1%}"]])


def opacus_step(name: str, batch: int) -> float:
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    layers = build_model(ModelConfig(name=name), (1, 28, 28), 10)
    for layer in layers:  # Opacus knows layers by their exact class, and needs their outputs kept
        vars(layer)["inplace"] = False
        if isinstance(layer, torch.nn.Conv2d):
            layer.__class__ = torch.nn.Conv2d
    model = GradSampleModule(layers.to(memory_format=torch.contiguous_format))
    options = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": batch}
    optimiser = DPOptimizer(torch.optim.AdamW(model.parameters()), **options)
    x, y = torch.randn(batch, 1, 28, 28), torch.arange(batch) % 10

    def step() -> None:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()

    return race({"": step}, 1, 1)[""]


def step_row(name: str, batch: int, steps: int) -> list[object]:
    """A private step takes all examples, so there is one client with a batch of them."""
    config = {"data": {"source": "fashion-mnist", "clients": 1, "samples": batch}, "model": name}
    keys = ["methods=centralized", f"train.steps={steps}"]

    def ours(*more: str) -> float:
        return run(config, *keys, *more)["methods"]["centralized"]["seconds"]["train"] / steps

    contestants = (
        partial(ours, f"train.batch={batch}", "train.optimizer=adamw"),
        partial(ours, "privacy.epsilon=3"),
        partial(opacus_step, name, batch),
    )
    plain, private, theirs = np.median([[each() for each in contestants] for _ in range(3)], 0)
    times = (f"{1000 * seconds:.1f}" for seconds in (plain, private, theirs))
    return [name, batch, *times, f"{private / plain:.2f}", f"{private / theirs:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["accuracy", "groups", "step"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if args.what == "accuracy":
        accuracy(args.folder, args.runs, args.plot)
    elif args.what == "groups":
        groups(args.runs)
    else:
        cases = [("mlp", 256, 100), ("mlp", 1024, 50), ("mlp", 8192, 20), ("small-cnn", 256, 6)]
        headers = ["Model", "Batch", "Plain, ms", "Private", "Opacus", "Over plain", "Over Opacus"]
        table(headers, (step_row(*case) for case in cases))
