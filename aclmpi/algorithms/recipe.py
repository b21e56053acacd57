"""The weights α* that the paper's methods share, as the `plan` section configures them."""

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from aclmpi.algorithms.survey import Survey
from aclmpi.collaboration.grouping import mean_weights
from aclmpi.collaboration.large import group_rows
from aclmpi.collaboration.weights import closed_form, conic, theory_capacity
from aclmpi.seeding import stream
from aclmpi.training.cohort import parameter_count


def capacities(clients: int) -> list[float]:
    """The values of λ worth trying. Pooling more clients against the same noise takes more."""
    if clients > 1000:
        return [8.0, 25.0, 80.0]
    return [1.5, 3.0, 5.0, 8.0, 13.0, 25.0] + [50.0] * (clients > 100)


def modular_groups(
    survey: Survey, divergence: np.ndarray, capacity: float, count: int | None
) -> tuple[np.ndarray, csr_array]:
    """Rank 0 only: the groups at this λ, and the mean α* of each."""
    weights = closed_form(divergence, survey.sizes, capacity)
    groups = group_rows(weights, count, stream(survey.config.seed, "grouping"))
    return groups, csr_array(mean_weights(weights, groups))


def recipe(survey: Survey) -> dict[str, Any]:
    """Collective. Leaves `divergence` and `weights` in rank 0's arrays, and describes them."""
    if survey.recipe is None:
        config = survey.config.plan
        divergence = survey.divergence(config.divergence)
        capacity = _capacity(survey, divergence)

        def solve() -> None:
            if config.weights == "conic":
                weights = conic(divergence, survey.sizes, capacity, survey.solver)
            else:
                weights = closed_form(divergence, survey.sizes, capacity)
            survey.arrays |= {"divergence": divergence, "weights": weights}

        survey.world.on_root(solve)
        survey.recipe = {"divergence": config.divergence, "capacity": capacity}
    return survey.recipe


def _capacity(survey: Survey, divergence: np.ndarray) -> float:
    config = survey.config.plan
    if config.capacity == "theory":
        return theory_capacity(parameter_count(survey.bench.model), int(survey.sizes.sum()))
    if config.capacity != "auto":
        return config.capacity
    count = None if config.groups == "auto" else config.groups
    scores = {}
    for capacity in capacities(len(survey.sizes)):
        plan = survey.world.on_root(partial(modular_groups, survey, divergence, capacity, count))
        losses = survey.proxy.losses(*plan)[survey.config.train.label_prior]
        scores[capacity] = survey.proxy.score(losses)
    best = min(scores, key=scores.__getitem__)
    survey.say(
        f"plan.capacity: λ = {best:g} has the lowest cross-validated loss, {scores[best]:.3f}."
    )
    return best
