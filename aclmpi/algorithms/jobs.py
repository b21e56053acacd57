"""Carrying out the plans, each method after the one whose model it starts from."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from aclmpi.algorithms import IN_ROUNDS
from aclmpi.algorithms.plan import Plan, by_size
from aclmpi.console import Console
from aclmpi.results import summary
from aclmpi.training.checkpoints import Outcome
from aclmpi.training.rounds import train_in_rounds
from aclmpi.training.trainer import Trainer, evaluation_steps
from aclmpi.training.wave import Job

Scored = Iterator[tuple[str, dict[str, Any]]]


def carry_out(plans: dict[str, Plan], trainer: Trainer, console: Console) -> Scored:
    """Collective. Yields each finished method, with its part of results.json."""
    config, sizes = trainer.bench.config, trainer.bench.federation.sizes
    bases: dict[bool, str] = {}  # the centralized models, without and with the label prior
    for method in sorted(config.methods, key=lambda name: plans[name].warm):
        plan, prior = plans[method], bool(plans[method].label_prior)
        job = Job(method, plan.groups, plan.weights, config.train.steps, config.train.lr, prior)
        if method == "centralized":
            bases[prior] = method
        if plan.warm and prior not in bases:
            bases[prior], everyone = f"{method}-base", np.zeros(len(sizes), np.int64)
            base = replace(
                job, name=bases[prior], groups=everyone, weights=by_size(everyone, sizes)
            )
            yield from _weighted(base, trainer, console)
        if plan.warm:
            start = trainer.world.on_root(partial(trainer.folder.model, bases[prior], 0))
            job = replace(job, start=start)
        if plan.brief:
            lr = config.train.finetune_lr or config.train.lr / 5
            job = replace(job, steps=config.train.finetune_steps, lr=lr)
        yield from (_in_rounds if method in IN_ROUNDS else _weighted)(job, trainer, console)


def _weighted(job: Job, trainer: Trainer, console: Console) -> Scored:
    count = job.weights.shape[0]
    with console.progress(f"{job.name} ({count} model{'s' * (count > 1)})") as advance:
        outcome = trainer.train(job, advance)
    yield job.name, _scores(job, outcome, trainer, trainer.bench.config.train.local_steps)


def _in_rounds(job: Job, trainer: Trainer, console: Console) -> Scored:
    fed = trainer.bench.config.fed
    job = replace(job, steps=fed.rounds, lr=fed.lr)
    method = IN_ROUNDS[job.name](trainer.bench, job)
    with console.progress(f"{job.name} ({fed.rounds} rounds)") as advance:
        outcomes = train_in_rounds(trainer, method, advance)
    if absent := method.lottery.never_drawn(fed.rounds):
        console.say(
            f"{job.name}: {absent:,} clients were in no round. Raise fed.rounds or fed.share."
        )
    for name, outcome in outcomes.items():
        yield name, _scores(job, outcome, trainer, 1) | {"rounds": fed.rounds}


def _scores(job: Job, outcome: Outcome, trainer: Trainer, stride: int) -> dict[str, Any]:
    marks = evaluation_steps(job.steps, trainer.bench.config.train.evaluations, stride)
    return {
        **summary.accuracies(outcome.hits, trainer.bench.federation.test_sizes),
        **summary.grouping(np.array(outcome.groups or job.groups)),
        "seconds": outcome.seconds,
        "curves": summary.curves(outcome.losses, job.steps, marks, outcome.accuracies),
    }
