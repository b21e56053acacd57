"""The weights α* that the paper's methods share, as the `plan` section configures them.

The capacity λ trades bias against variance: a larger one pools more clients.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from aclmpi.config.schema import PlanConfig
from aclmpi.planning.grouping.many_clients import group_rows
from aclmpi.planning.grouping.partition import mean_weights
from aclmpi.planning.grouping.weights import (
    closed_form_weights,
    cone_program_weights,
    theory_capacity,
)
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.seeding import stream

# Above so many clients few values of λ are tried, since each takes long.
MANY_CLIENTS = 1000


def capacities(client_count: int) -> list[float]:
    """Return the values of λ worth trying. Pooling more clients takes a larger one."""
    if client_count > MANY_CLIENTS:
        return [8.0, 25.0, 80.0]
    values = [1.5, 3.0, 5.0, 8.0, 13.0, 25.0]
    if client_count > 100:
        values.append(50.0)
    return values


def wanted_group_count(config: PlanConfig) -> int | None:
    """Return the number of groups that the user asked for, or None if the data is to decide."""
    return None if config.groups == "auto" else config.groups


def modular_groups(
    divergence: np.ndarray, sizes: np.ndarray, *, capacity: float, count: int | None, seed: int
) -> tuple[np.ndarray, csr_array]:
    """Return the groups that maximise modularity at this λ, and the mean α* of each."""
    weights = closed_form_weights(divergence, sizes, capacity)
    groups = group_rows(weights, count=count, rng=stream(seed, "grouping"))
    return groups, csr_array(mean_weights(weights, groups))


def solve_weights(statistics: ClientStatistics) -> dict[str, Any]:
    """Find α*, unless an earlier method has, and return its divergence's name and its λ.

    Rank 0 then has α* in `statistics.arrays["weights"]`. Every rank must call it.
    """
    if statistics.weight_settings is None:
        name = statistics.config.plan.divergence
        divergence = statistics.gather_divergence(name)
        capacity = _choose_capacity(statistics, divergence)
        statistics.world.on_root(partial(_keep_weights, statistics, divergence, capacity))
        statistics.weight_settings = {"divergence": name, "capacity": capacity}
    return statistics.weight_settings


def _keep_weights(statistics: ClientStatistics, divergence: np.ndarray, capacity: float) -> None:
    """On rank 0: solve for α*, and keep it with its divergence."""
    if statistics.config.plan.weights == "conic":
        solver = statistics.choose_solver()
        weights = cone_program_weights(divergence, statistics.sizes, capacity, solver=solver)
    else:
        weights = closed_form_weights(divergence, statistics.sizes, capacity)
    statistics.arrays["divergence"] = divergence
    statistics.arrays["weights"] = weights


def _choose_capacity(statistics: ClientStatistics, divergence: np.ndarray) -> float:
    capacity = statistics.config.plan.capacity
    if capacity == "theory":
        return theory_capacity(statistics.parameter_count, int(statistics.sizes.sum()))
    if capacity == "auto":
        return _cross_validate_capacity(statistics, divergence)
    return capacity


def _cross_validate_capacity(statistics: ClientStatistics, divergence: np.ndarray) -> float:
    """Return the λ whose groups the proxy scores best."""
    config = statistics.config
    find_groups = partial(
        modular_groups,
        divergence,
        statistics.sizes,
        count=wanted_group_count(config.plan),
        seed=config.seed,
    )
    proxy = statistics.fit_proxy()
    scores = {}
    for capacity in capacities(len(statistics.sizes)):
        groups, weights = statistics.world.on_root(partial(find_groups, capacity=capacity))
        losses = proxy.losses(groups, weights)[config.train.label_prior]
        scores[capacity] = proxy.score(losses)

    best = min(scores, key=lambda capacity: scores[capacity])
    statistics.say(
        f"plan.capacity: λ = {best:g} has the lowest cross-validated loss, {scores[best]:.3f}."
    )
    return best
