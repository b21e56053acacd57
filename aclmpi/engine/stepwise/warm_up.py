"""A short centralized training, whose network gives features for planning."""

import numpy as np
from torch import nn

from aclmpi.config import TrainConfig
from aclmpi.distributed.teams import Team
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job
from aclmpi.engine.stepwise.work import GroupTrainer, Recipe
from aclmpi.planning.plan import by_size

SHARE_OF_STEPS = 5


def warm_up(
    architectures: Architectures, data: ClientData, everyone: Team, config: TrainConfig
) -> nn.Module:
    """Collective. There is no schedule yet, so all ranks train it, each on its own clients."""
    federation, steps = data.federation, max(1, config.steps // SHARE_OF_STEPS)
    groups = np.zeros(len(federation.names), np.int64)
    job = Job("warm-up", groups, by_size(groups, federation.sizes), steps, config.lr, True)
    trainer = GroupTrainer(
        job,
        [0],
        Recipe(architecture=0, config=config),
        architectures=architectures,
        data=data,
        team=everyone,
        holders=federation.owners,
    )
    for step in range(steps):
        trainer.step(step)
    trainer.settle(steps)
    return trainer.stack.models[0]
