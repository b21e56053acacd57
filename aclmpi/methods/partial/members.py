"""The networks of partial pooling: their bins, and the job that trains them."""

from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import vstack
from torch import nn

from aclmpi.config import Config
from aclmpi.data.federation import Federation
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.jobs import Job
from aclmpi.engine.stepwise.kind import EnsembleMembers
from aclmpi.models.table import FOLDS, INPUT_DROPOUTS, TableNetwork
from aclmpi.planning.plan import Plan, by_size
from aclmpi.seeding import torch_seed
from aclmpi.tasks.task import task_of

# The folds that each member holds out. Each rate of dropout cuts the rows in its own way.
HELD = (*((k, k + FOLDS) for k in range(FOLDS)), *((2 * k, 2 * k + 1) for k in range(FOLDS)))
RATE, DECAY, PATIENCE = 4e-3, 0.3, 8
# A member may see this many times the examples of another method's model. It mostly stops sooner.
ALLOWANCE = 7.5


def members_name(method: str) -> str:
    return f"{method}-members"


def members_job(
    name: str, plan: Plan, config: Config, federation: Federation, architectures: Architectures
) -> tuple[Job, Architectures]:
    """The job, and the architectures with its own added."""
    assert plan.bins is not None
    task, train, examples = task_of(federation.encoding), config.train, federation.sizes.sum()
    offsets = task.offsets(federation.label_counts.sum(0))

    def begin(model: nn.Module, number: int) -> None:
        assert isinstance(model, TableNetwork)
        model.begin(number, torch_seed(config.seed, "member", number), offsets)

    with torch.random.fork_rng([]):
        network = TableNetwork(federation.encoding.shape[0], task.width, plan.bins, plan.groups)
    network.to(architectures.device)
    begin(network, 0)
    batch = 64 if examples < 2000 else 256 if examples < 50_000 else 1024
    settings = {"optimizer": "adamw", "momentum": 0.9, "weight_decay": DECAY, "batch": batch}
    settings |= {"gradient": "sampled", "schedule": "cosine", "local_steps": 1}
    everyone = by_size(np.zeros_like(plan.groups), federation.sizes)
    job = Job(
        members_name(name),
        plan.groups,
        vstack([everyone] * FOLDS * len(INPUT_DROPOUTS), "csr"),
        max(1, round(ALLOWANCE * train.steps * train.batch / batch)),
        RATE,
        held=HELD,
        patience=PATIENCE if train.patience is None else train.patience,
        part_of=name,
        kind=EnsembleMembers(
            architecture=len(architectures.templates), settings=settings, begin=begin
        ),
    )
    return job, replace(architectures, templates=[*architectures.templates, network])
