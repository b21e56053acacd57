"""The weights α* that the paper's methods share, as the `plan` section configures them."""

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from aclmpi.planning.grouping.many_clients import group_rows
from aclmpi.planning.grouping.partition import mean_weights
from aclmpi.planning.grouping.weights import closed_form, conic, theory_capacity
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.seeding import stream


def capacities(clients: int) -> list[float]:
    """The values of λ worth trying. Pooling more clients against the same noise takes more."""
    if clients > 1000:
        return [8.0, 25.0, 80.0]
    return [1.5, 3.0, 5.0, 8.0, 13.0, 25.0] + [50.0] * (clients > 100)


def modular_groups(
    statistics: ClientStatistics, divergence: np.ndarray, capacity: float, count: int | None
) -> tuple[np.ndarray, csr_array]:
    """Rank 0 only: the groups at this λ, and the mean α* of each."""
    weights = closed_form(divergence, statistics.sizes, capacity)
    groups = group_rows(weights, count, stream(statistics.config.seed, "grouping"))
    return groups, csr_array(mean_weights(weights, groups))


def recipe(statistics: ClientStatistics) -> dict[str, Any]:
    """Collective. Leaves `divergence` and `weights` in rank 0's arrays, and describes them."""
    if statistics.recipe is None:
        config = statistics.config.plan
        divergence = statistics.divergence(config.divergence)
        capacity = _capacity(statistics, divergence)

        def solve() -> None:
            if config.weights == "conic":
                weights = conic(divergence, statistics.sizes, capacity, statistics.solver)
            else:
                weights = closed_form(divergence, statistics.sizes, capacity)
            statistics.arrays |= {"divergence": divergence, "weights": weights}

        statistics.world.on_root(solve)
        statistics.recipe = {"divergence": config.divergence, "capacity": capacity}
    return statistics.recipe


def _capacity(statistics: ClientStatistics, divergence: np.ndarray) -> float:
    config = statistics.config.plan
    if config.capacity == "theory":
        return theory_capacity(statistics.parameters, int(statistics.sizes.sum()))
    if config.capacity != "auto":
        return config.capacity
    count = None if config.groups == "auto" else config.groups
    scores = {}
    for capacity in capacities(len(statistics.sizes)):
        plan = statistics.world.on_root(
            partial(modular_groups, statistics, divergence, capacity, count)
        )
        losses = statistics.proxy().losses(*plan)[statistics.config.train.label_prior]
        scores[capacity] = statistics.proxy().score(losses)
    best = min(scores, key=scores.__getitem__)
    statistics.say(
        f"plan.capacity: λ = {best:g} has the lowest cross-validated loss, {scores[best]:.3f}."
    )
    return best
