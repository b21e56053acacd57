"""The networks of partial pooling: their bins, and the job that trains them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from scipy.sparse import vstack
from torch import nn

from aclmpi.config import Config
from aclmpi.data.federation import Federation
from aclmpi.distributed.quantiles import quantiles
from aclmpi.distributed.world import World
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.jobs import Job, Members
from aclmpi.models.table import FOLDS, INPUT_DROPOUTS, TableNetwork
from aclmpi.planning.plan import Plan, by_size
from aclmpi.seeding import torch_seed
from aclmpi.tasks.task import task_of

# The folds that each member holds out. Each rate of dropout cuts the rows in its own way.
HELD = (*((k, k + FOLDS) for k in range(FOLDS)), *((2 * k, 2 * k + 1) for k in range(FOLDS)))
RATE, DECAY, PATIENCE = 4e-3, 0.3, 8
# A member may see this many times the examples of another method's model. It mostly stops sooner.
ALLOWANCE = 7.5
MIN_BIN = 1e-4  # of a standard deviation


def quantile_bins(x: np.ndarray, world: World) -> np.ndarray:
    """Collective: a row of column, start and end for each bin of a column with several values."""
    count = 16 if x.shape[1] <= 30 else 8 if x.shape[1] <= 400 else 4
    bins = []
    for column, knots in enumerate(quantiles(x, np.linspace(0, 1, count + 1), world)):
        knots = knots[np.diff(knots, prepend=-np.inf) > MIN_BIN]
        if len(knots) > 2:
            bins += [(column, *ends) for ends in pairwise(knots)]
    return np.array(bins, np.float32).reshape(-1, 3)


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
        members=Members(len(architectures.templates), settings, begin),
    )
    return job, replace(architectures, templates=[*architectures.templates, network])
