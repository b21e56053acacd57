"""The training step in plain PyTorch: one model, one client at a time, one process."""

import copy

import numpy as np
import torch
from support import bench_for

from aclmpi.engine.batches import Batches
from aclmpi.engine.stepwise import Job, Wave

WEIGHTS = np.array(
    [
        [0.5, 0.1, 0.1, 0.1, 0.1, 0.1],
        [0, 0, 0, 0.2, 0.3, 0.5],
        [0, 0, 1, 0, 0, 0],
    ]
)
GROUPS = np.array([0, 0, 2, 1, 1, 1])


def job(steps, label_prior=False):
    from scipy.sparse import csr_array

    return Job("test", GROUPS, csr_array(WEIGHTS), steps, 0.05, label_prior)


def trained(bench, steps, label_prior=False):
    wave = Wave(bench, job(steps, label_prior), [0, 1, 2])
    for step in range(steps):
        wave.step(step)
    return wave


def plain_training(config, overrides, steps, label_prior=False):
    """The three models after `steps`, each with its last gradient. Only the batches are ours."""
    with bench_for(config, *overrides) as bench:
        train, data, models = bench.config.train, bench.federation, []
        x = (bench.train.x - bench.train.x.mean(0)) / bench.train.x.std(0, correction=0)
        batches = Batches(bench, job(steps).weights, [0, 1, 2])
        for k, alpha in enumerate(WEIGHTS):
            model = copy.deepcopy(bench.model)
            decay = train.weight_decay
            decay = 5 * (alpha**2 / data.sizes).sum() if decay == "auto" else decay
            optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=decay)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
            for step in range(steps):
                batch = batches.at(step)
                drawn = batch.rows[k, : batch.counts[k]]
                optimizer.zero_grad()
                for client in bench.train.slots[drawn].unique():
                    rows = drawn[bench.train.slots[drawn] == client]
                    share = alpha[client] if train.gradient == "exact" else len(rows) / train.batch
                    counts = torch.from_numpy(data.label_counts[client]).float()
                    logits = model(x[rows]) + label_prior * (counts + 0.5).log()
                    (
                        share * torch.nn.functional.cross_entropy(logits, bench.train.y[rows])
                    ).backward()
                optimizer.step()
                schedule.step()
            models.append(model)
    return models
