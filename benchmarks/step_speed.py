"""A group's training step on the MNIST CNN, beside a per-client loop in plain PyTorch.

    python benchmarks/step_speed.py [--threads 1] [--accuracy-steps 100]

Both take 60 examples a step from 10 clients. The loop has every plain PyTorch speed-up that
aclmpi has: resident data, channels last, pooling before ReLU and fused SGD.
"""

import argparse
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from harness import race, table
from torch import nn

from aclmpi.app.console import Console
from aclmpi.app.running.preparation import Request, Setup, prepare_run
from aclmpi.config import load_config
from aclmpi.distributed.devices import has_fast_bf16
from aclmpi.distributed.world import World
from aclmpi.engine.evaluation import score
from aclmpi.engine.jobs import Job
from aclmpi.engine.stepwise.kind import Stepwise
from aclmpi.engine.stepwise.work import Recipe, StepwiseWork
from aclmpi.planning.plan import weights_by_size

BATCH, LR = 60, 0.02


def group_trainer(setup: Setup, bf16: bool, steps: int) -> StepwiseWork:
    config, data = setup.config, setup.data
    architectures, everyone = setup.architectures, setup.everyone
    groups = np.zeros(len(data.federation.names), np.int64)
    job = Job(
        name="group",
        kind=Stepwise(),
        groups=groups,
        weights=weights_by_size(groups, data.federation.sizes),
        steps=steps,
        lr=LR,
    )
    return StepwiseWork(
        job,
        [0],
        Recipe(architecture=0, config=config.train),
        architectures=replace(architectures, bf16=bf16),
        data=data,
        team=everyone,
    )


def ours(setup: Setup, bf16: bool) -> Callable[[], None]:
    trainer, counter = group_trainer(setup, bf16, 10**6), itertools.count()

    def step() -> None:
        trainer.step(next(counter))
        if setup.data.device.type == "cuda":
            torch.cuda.synchronize()

    return step


def loop(setup: Setup) -> Callable[[], None]:
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(inplace=True), nn.Linear(512, 10)),
    ).to(setup.data.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9, fused=True)
    sizes = setup.data.federation.sizes.tolist()
    images = setup.data.federation.encoding.prepare(torch.from_numpy(setup.data.federation.train.x))
    clients = list(zip(images.split(sizes), setup.data.train.y.split(sizes), strict=True))

    def step() -> None:
        optimizer.zero_grad()
        for x, y in clients:
            rows = torch.randint(len(y), (BATCH // len(clients),), device=setup.data.device)
            (nn.functional.cross_entropy(model(x[rows]), y[rows]) / len(clients)).backward()
        optimizer.step()
        if setup.data.device.type == "cuda":
            torch.cuda.synchronize()

    return step


def accuracy(setup: Setup, bf16: bool, steps: int) -> str:
    trainer = group_trainer(setup, bf16, steps)
    for step in range(steps):
        trainer.step(step)
    scored = score(trainer.outputs()[0], trainer.clients, setup.data, False)
    return f"{np.mean([correct.mean() for _, correct in scored]):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--accuracy-steps", type=int, default=100)
    args = parser.parse_args()
    with ExitStack() as stack:

        def setup_of(clients: int) -> Setup:
            data = {"source": "mnist", "clients": clients, "samples": 10_000}
            config = load_config({"data": data, "model": "mnist-cnn", "train": {"batch": BATCH}})
            return stack.enter_context(
                prepare_run(config, World(), Console(False), Request(threads=args.threads))
            )

        few, many = setup_of(10), setup_of(1000)
        steps = {
            "loop": loop(few),
            "fp32": ours(few, False),
            "fp32, 1,000 clients": ours(many, False),
        }
        bf16 = "bf16" if has_fast_bf16(few.data.device) else "bf16, emulated"
        times = race(steps) | race({bf16: ours(few, True)}, 3, 1 if "emulated" in bf16 else 10)
        rows = [(k, f"{1e3 * t:.1f}", f"{times['loop'] / t:.2f}×") for k, t in times.items()]
        table(["Step", "ms", "Faster than the loop"], rows)
        print(f"1,000 clients against 10: {times['fp32, 1,000 clients'] / times['fp32']:.2f}×\n")
        if args.accuracy_steps:
            scores = [accuracy(few, bf16, args.accuracy_steps) for bf16 in (False, True)]
            table(["Steps", "fp32", "bf16"], [[args.accuracy_steps, *scores]])


if __name__ == "__main__":
    main()
