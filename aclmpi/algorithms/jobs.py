"""From plans to training jobs, in an order in which each finds the model that it starts from."""

from collections.abc import Iterator

import numpy as np

from aclmpi.algorithms.plan import Plan, by_size
from aclmpi.config import TrainConfig
from aclmpi.training.wave import Job


def jobs_for(
    plans: dict[str, Plan], config: TrainConfig, sizes: np.ndarray
) -> Iterator[tuple[Job, str | None]]:
    """Each job, with the name of the earlier job whose model it starts from, if any."""
    everyone = np.zeros(len(sizes), np.int64)
    bases: dict[bool, str] = {}
    for method, plan in sorted(plans.items(), key=lambda item: item[1].warm):
        prior = bool(plan.label_prior)
        if method == "centralized":
            bases[prior] = method
        if plan.warm and prior not in bases:
            bases[prior] = f"{method}-base"
            yield (
                Job(
                    bases[prior], everyone, by_size(everyone, sizes), config.steps, config.lr, prior
                ),
                None,
            )
        steps, lr = config.steps, config.lr
        if plan.brief:
            steps, lr = config.finetune_steps, config.finetune_lr or config.lr / 5
        yield (
            Job(method, plan.groups, plan.weights, steps, lr, prior),
            bases[prior] if plan.warm else None,
        )
