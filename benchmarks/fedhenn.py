"""FedHeNN's first row at full length, scored as its authors score: a mean of the last 10 rounds.

    python benchmarks/fedhenn.py FOLDER [RUN ...] [KEY=VALUE ...]
    python benchmarks/fedhenn.py FOLDER --penalty

The runs are kept in FOLDER, and taken up again from there. `--penalty` looks into the finished
ones: the alignment term beside the task's loss, and other ways to score the global model.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from harness import CONFIGS, run_in, table

import aclmpi
from aclmpi.app.console import Console
from aclmpi.app.running.preparation import prepare_run
from aclmpi.config import load_config
from aclmpi.distributed.world import World
from aclmpi.methods.cka import cka
from aclmpi.models.layers import representation

COMMON = ["model=lenet", "data.test_samples=100", "train.evaluations=100"]
MIXED = ["model=", "models=[lenet, lenet-shallow]", "methods=fedhenn-hetero"]
RUNS = {
    "fedhenn": ["methods=fedhenn"],
    "eta0": ["methods=fedhenn", "fed.alignment.eta=0"],  # whose global model is FedAvg's
    "fedprox": ["methods=fedprox"],
    "fedrep": ["methods=fedrep"],
    "hetero": [*MIXED, "fed.alignment.every=8"],
}


def rows(folder: Path, names: list[str], keys: list[str]) -> list[list[str]]:
    found = []
    for name in names:
        results = run_in(folder / name, "fedhenn-cifar10", *COMMON, *RUNS[name], *keys)
        for method, scores in results["methods"].items():
            last = 100 * np.array(scores["curves"]["accuracy"])[-10:, 1]
            found.append([name, method, f"{last.mean():.1f}", f"{last.min():.1f}–{last.max():.1f}"])
    return found


def looked_into(run: Path) -> list[str]:
    """Means over the clients. Gradients are of the global model after one epoch on the client."""
    config = load_config(CONFIGS / "fedhenn-cifar10.yaml", [*COMMON, "methods=fedhenn"])
    with prepare_run(config, World(), Console(False)) as setup:
        data, found = setup.data, []
        counts, generator = data.federation.label_counts, torch.Generator().manual_seed(0)
        x = data.inputs(data.train, torch.randperm(counts.sum(), generator=generator)[:1000])
        shared = aclmpi.load_model(run, "0", "fedhenn-global")
        with torch.no_grad():
            target = representation(shared, x)
        for client, own in enumerate(counts):
            test, train = (
                torch.from_numpy(part.rows(np.array([client]), np.array([size])))
                for part, size in ((data.test, 100), (data.train, own.sum()))
            )
            with torch.no_grad():
                logits, y = shared(data.inputs(data.test, test)), data.test.y[test]
                latest = representation(aclmpi.load_model(run, str(client), "fedhenn"), x)
            masked = logits + torch.from_numpy(own).log()
            scores = [(each.argmax(1) == y).float().mean().item() for each in (logits, masked)]
            drift = 1 - cka(latest, [target], [1.0], "linear").item()
            found.append([*scores, drift, *gradients(run, data, train, x, target, generator)])
    plain, masked, drift, task, penalty = np.mean(found, 0)
    return [
        run.name,
        f"{plain:.1%}",
        f"{masked:.1%}",
        *(f"{v:.3f}" for v in (drift, task, penalty)),
    ]


def gradients(run, data, rows, x, target, generator) -> list[float]:
    """The lengths of the gradients of the client's whole loss, and of the last round's penalty."""
    model = aclmpi.load_model(run, "0", "fedhenn-global").requires_grad_()
    optimiser = torch.optim.SGD(model.parameters(), 0.01, 0.5)

    def loss(part: torch.Tensor) -> torch.Tensor:
        return data.losses(model(data.inputs(data.train, part)), part, False).mean()

    def length(value: torch.Tensor) -> float:
        parts = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
        return torch.nn.utils.get_total_norm(parts).item()

    for part in rows[torch.randperm(len(rows), generator=generator)].split(10):
        optimiser.zero_grad()
        loss(part).backward()
        optimiser.step()
    penalty = 0.1 * (1 - cka(representation(model, x), [target], [1.0], "linear"))
    return [length(loss(rows)), length(penalty)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--penalty", action="store_true")
    args = parser.parse_args()
    if args.penalty:
        headers = ["Run", "Global", "Among own classes", "1 − CKA", "Task's gradient", "Penalty's"]
        table(headers, (looked_into(args.folder / name) for name in ("eta0", "fedhenn")))
    else:
        names, keys = ([w for w in args.words if ("=" in w) == key] for key in (False, True))
        table(["Run", "Method", "Accuracy", "Range"], rows(args.folder, names or [*RUNS], keys))
