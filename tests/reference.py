"""The training step in plain PyTorch: one model, one client at a time, one process."""

import copy

import numpy as np
import torch
from scipy.sparse import csr_array
from support import set_up

from aclmpi.engine.jobs import Job
from aclmpi.engine.stepwise.batches import WeightedBatches
from aclmpi.engine.stepwise.kind import Stepwise
from aclmpi.engine.stepwise.teammates import Teammate
from aclmpi.engine.stepwise.work import Recipe, StepwiseWork

WEIGHTS = np.array(
    [
        [0.5, 0.1, 0.1, 0.1, 0.1, 0.1],
        [0, 0, 0, 0.2, 0.3, 0.5],
        [0, 0, 1, 0, 0, 0],
    ]
)
GROUPS = np.array([0, 0, 2, 1, 1, 1])


def job_of(groups, weights, steps, lr, **more):
    """A stepwise job, unless it is given another `kind`."""
    fields = {"name": "test", "kind": Stepwise()} | more
    return Job(groups=groups, weights=weights, steps=steps, lr=lr, **fields)


def job(steps, label_prior=False):
    return job_of(GROUPS, csr_array(WEIGHTS), steps, 0.05, label_prior=label_prior)


def trainer_of(setup, job, models, pinned=False, start=None):
    """For a team of all ranks. Unless `pinned`, each of them reads every client."""
    config, data = setup.config, setup.data
    architectures, everyone = setup.architectures, setup.everyone
    if not pinned:
        data.borrow(np.arange(len(job.groups)))
    holders = data.federation.owners if pinned else None
    recipe = Recipe(architecture=0, config=config.train)
    return StepwiseWork(
        job,
        models,
        recipe,
        architectures=architectures,
        data=data,
        team=everyone,
        holders=holders,
        start=start,
    )


def trained(setup, steps, label_prior=False, pinned=False):
    trainer = trainer_of(setup, job(steps, label_prior), [0, 1, 2], pinned)
    for step in range(steps):
        trainer.step(step)
    return trainer


def plain_training(config, overrides, steps, label_prior=False):
    """The three models after `steps`, each with its last gradient. Only the batches are ours."""
    with set_up(config, *overrides) as setup:
        train, data, models = setup.config.train, setup.data.federation, []
        stored = torch.from_numpy(setup.data.federation.train.x)
        x = (stored - stored.mean(0)) / stored.std(0, correction=0)
        batches = WeightedBatches(job(steps), [0, 1, 2], Teammate(), setup.data, train, seed=0)
        for k, alpha in enumerate(WEIGHTS):
            model = copy.deepcopy(setup.architectures.templates[0])
            decay = train.weight_decay
            decay = 5 * (alpha**2 / data.sizes).sum() if decay == "auto" else decay
            optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=decay)
            if train.optimizer == "adamw":
                optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=decay)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
            for step in range(steps):
                batch = batches.at(step)
                drawn = batch.rows[k, : batch.counts[k]]
                optimizer.zero_grad()
                for client in setup.data.train.slots[drawn].unique():
                    rows = drawn[setup.data.train.slots[drawn] == client]
                    share = alpha[client] if train.gradient == "exact" else len(rows) / train.batch
                    counts = torch.from_numpy(data.label_counts[client]).float()
                    logits = model(x[rows]) + label_prior * (counts + 0.5).log()
                    (
                        share * torch.nn.functional.cross_entropy(logits, setup.data.train.y[rows])
                    ).backward()
                optimizer.step()
                schedule.step()
            models.append(model)
    return models
