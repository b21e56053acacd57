"""A short centralized training, whose network gives features for planning."""

import numpy as np
from torch import nn

from aclmpi.config import TrainConfig
from aclmpi.distributed.teams import Team
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job
from aclmpi.engine.stepwise.kind import Stepwise
from aclmpi.engine.stepwise.work import Recipe, StepwiseWork
from aclmpi.planning.plan import weights_by_size

# It takes one step for so many of the real training.
STEPS_DIVISOR = 5


def warm_up(
    architectures: Architectures, data: ClientData, everyone: Team, config: TrainConfig
) -> nn.Module:
    """Return a model that was briefly trained on all clients. Every rank must call it.

    There is no schedule yet, so all ranks train it, each on its own clients.
    """
    federation = data.federation
    one_group = np.zeros(len(federation.names), np.int64)
    job = Job(
        name="warm-up",
        kind=Stepwise(),
        groups=one_group,
        weights=weights_by_size(one_group, federation.sizes),
        steps=max(1, config.steps // STEPS_DIVISOR),
        lr=config.lr,
        label_prior=True,
    )
    work = StepwiseWork(
        job,
        [0],
        Recipe(architecture=0, config=config),
        architectures=architectures,
        data=data,
        team=everyone,
        holders=federation.owners,
    )
    for step in range(job.steps):
        work.step(step)
    work.settle(job.steps)
    return work.stack.models[0]
