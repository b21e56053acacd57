"""Untuned private runs: their accuracy, their groups, what trust saves, and the cost of a step.

    python benchmarks/privacy.py accuracy FOLDER [--runs 10] [--plot FILE] [--images]
    python benchmarks/privacy.py trust FOLDER [--runs 10]
    python benchmarks/privacy.py groups [--runs 10]
    python benchmarks/privacy.py step

FOLDER has school.csv.gz, heart-flamby.csv and vehicle.csv.gz. The published figures take the
inputs' scales as public, and so does `from-data`; with a declared schema, they are paid for from
the budget too. A private run's own scores are noisy, so tables are scored from `predict`.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from harness import race, run, run_in, table

import aclmpi
from aclmpi.config import ModelConfig
from aclmpi.models import build_model

EPSILONS = (0.3, 1, 3, 6)
# What a cardiologist could say without the file.
HEART = {"age": [18, 90], "trestbps": [80, 220], "chol": [0, 600], "thalach": [50, 220]}
HEART |= {"oldpeak": [-3, 7]} | {name: [0, 1] for name in ("sex", "fbs", "exang", "disease")}

SCHOOL = {f"x{i}": [0, 100 if i in (4, 5) else 1] for i in range(1, 28)} | {"score": [1, 70]}
SCHOOL_RANGE = 69

Trial = Callable[[float | None, int], float]


def auto(config: dict[str, Any], privacy: dict[str, Any], epsilon: float, seed: int) -> dict:
    keys = {"seed": seed, "methods": ["auto"], "privacy": privacy | {"epsilon": epsilon}}
    return run(config | keys)["methods"]["auto"]


def predict_test_rows(
    rows: pd.DataFrame, data: dict[str, str], privacy: dict[str, Any] | None, seed: int
) -> pd.DataFrame:
    """Train `auto` on a table whose column `split` names its test rows, and predict those."""
    config = {"seed": seed, "methods": ["auto"], "privacy": privacy}
    with tempfile.TemporaryDirectory() as scratch:
        rows.to_csv(Path(scratch, "rows.csv"), index=False)
        source = {"path": Path(scratch, "rows.csv"), "test_column": "split"}
        run_in(Path(scratch, "run"), config | {"data": data | source})
        tested = rows[rows["split"] == "test"]
        return tested.assign(predicted=aclmpi.predict(Path(scratch, "run"), tested).labels)


def school_error(folder: Path, privacy: dict[str, Any], epsilon: float | None, seed: int) -> float:
    """Return the mean squared error on a random fifth of the rows, with scores from 0 to 1."""
    rows = pd.read_csv(folder / "school.csv.gz")
    is_test = np.random.default_rng(seed).random(len(rows)) < 0.2
    rows["split"] = np.where(is_test, "test", "train")
    keys = privacy | {"delta": 1e-3, "epsilon": epsilon} if epsilon else None
    tested = predict_test_rows(rows, {"label": "score", "client": "school"}, keys, seed)
    return float((((tested["predicted"] - tested["score"]) / SCHOOL_RANGE) ** 2).mean())


def heart_accuracy(
    folder: Path, privacy: dict[str, Any], epsilon: float | None, seed: int
) -> float:
    """Return the mean of the hospitals' accuracies on FLamby's split."""
    rows = pd.read_csv(folder / "heart-flamby.csv")
    keys = privacy | {"delta": 1e-4, "epsilon": epsilon} if epsilon else None
    tested = predict_test_rows(rows, {"label": "disease", "client": "hospital"}, keys, seed)
    correct = tested["predicted"] == tested["disease"]
    return float(correct.groupby(tested["hospital"]).mean().mean())


def cifar_accuracy(epsilon: float | None, seed: int) -> float:
    """Return the run's own score, whose noise is small beside its 6,000 test images."""
    keys = [f"privacy.epsilon={epsilon}"] if epsilon else []
    return run("cifar10-backbone", "methods=auto", *keys)["methods"]["auto"]["accuracy"]


def trials(folder: Path) -> dict[str, dict[str, Trial]]:
    kinds = pd.read_csv(folder / "heart-flamby.csv")[["cp", "restecg"]]
    heart = HEART | {name: sorted(set(values)) for name, values in kinds.items()}

    def variants(trial: Callable[..., float], schema: dict[str, Any]) -> dict[str, Trial]:
        return {
            "from-data": partial(trial, folder, {"schema": "from-data"}),
            "declared": partial(trial, folder, {"schema": schema}),
            "declared, trust: host": partial(trial, folder, {"schema": schema, "trust": "host"}),
        }

    return {
        "school, mean squared error": variants(school_error, SCHOOL),
        "heart-flamby, accuracy": variants(heart_accuracy, heart),
    }


def simulated_rows(count: int, seed: int) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return rows of ten normal inputs with a logistic outcome `y`, and their schema."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 10))
    log_odds = x @ np.linspace(-1.2, 1.2, 10)
    rows = pd.DataFrame(x.round(3)).add_prefix("x")
    schema = {name: [-4, 4] for name in rows} | {"y": [0, 1]}
    return rows.assign(y=(rng.logistic(size=count) < log_odds).astype(int)), schema


def vehicle_rows(folder: Path, count: int, seed: int) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return some of the sensors' rows, whose 100 inputs their authors scaled to ±1."""
    rows = pd.read_csv(folder / "vehicle.csv.gz").drop(columns=["run", "sensor"])
    rows = rows.rename(columns={"aav": "y"}).sample(count, random_state=seed, ignore_index=True)
    return rows.copy(), {name: [-1, 1] for name in rows} | {"y": [0, 1]}


def trust(folder: Path, runs: int) -> None:
    """Compare 16 clients of 100 training rows with the same rows as one client, at ε = 0.3."""
    sources = {"simulated": simulated_rows, "vehicle": partial(vehicle_rows, folder)}
    training_rows, test_rows = 1600, 3000

    def accuracy_of(source: str, clients: int, whom: str, seed: int) -> float:
        rows, schema = sources[source](training_rows + test_rows, seed)
        rows["split"] = np.where(rows.index < training_rows, "train", "test")
        rows["site"] = rows.index % clients
        privacy = {"epsilon": 0.3, "trust": whom, "schema": schema}
        tested = predict_test_rows(rows, {"label": "y", "client": "site"}, privacy, seed)
        return float((tested["predicted"] == tested["y"]).mean())

    def cell(*arm: Any) -> str:
        found = [accuracy_of(*arm, seed) for seed in range(runs)]
        return f"{np.mean(found):.3f} ± {np.std(found, ddof=1):.3f}"

    arms = {"One client": (1, "ranks"), "16, ranks": (16, "ranks"), "16, host": (16, "host")}
    rows = ([source, *(cell(source, *arm) for arm in arms.values())] for source in sources)
    table(["Data", *arms], rows)


def accuracy(folder: Path, runs: int, plot: Path | None, with_images: bool) -> None:
    from matplotlib.figure import Figure

    settings = trials(folder)
    if with_images:
        settings["CIFAR-10 on a backbone, accuracy"] = {"declared": cifar_accuracy}
    figure = Figure((3.4 * len(settings), 3), layout="constrained")
    rows = []
    panels = figure.subplots(1, len(settings))
    for axes, (title, schemas) in zip(panels, settings.items(), strict=True):
        # The images have one split, so their runs differ little.
        count = min(runs, 3) if "CIFAR" in title else runs
        plain = statistics.mean(schemas["declared"](None, seed) for seed in range(min(runs, 3)))
        axes.axhline(plain, color="grey", linestyle=":", label="no privacy")
        digits = 4 if plain < 0.1 else 3
        for schema, trial in schemas.items():
            found = np.array([[trial(e, seed) for seed in range(count)] for e in EPSILONS])
            means, spreads = found.mean(1), found.std(1, ddof=1)
            axes.errorbar(EPSILONS, means, spreads, marker="o", capsize=3, label=schema)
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
    parser.add_argument("what", choices=["accuracy", "trust", "groups", "step"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--images", action="store_true", help="add CIFAR-10 on a backbone")
    args = parser.parse_args()
    if args.what == "accuracy":
        accuracy(args.folder, args.runs, args.plot, args.images)
    elif args.what == "trust":
        trust(args.folder, args.runs)
    elif args.what == "groups":
        groups(args.runs)
    else:
        cases = [("mlp", 256, 100), ("mlp", 1024, 50), ("mlp", 8192, 20), ("small-cnn", 256, 6)]
        headers = ["Model", "Batch", "Plain, ms", "Private", "Opacus", "Over plain", "Over Opacus"]
        table(headers, (step_row(*case) for case in cases))
