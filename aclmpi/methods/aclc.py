"""ACLC: a model for each cluster of the rows of α*."""

from functools import partial
from typing import Any

from aclmpi.methods.method import Method, Needs
from aclmpi.planning.collaboration import solve_weights, wanted_group_count
from aclmpi.planning.grouping.aclc import group_by_clustering
from aclmpi.planning.grouping.many_clients import group_rows
from aclmpi.planning.grouping.partition import count_groups
from aclmpi.planning.plan import Plan, plan_from_grouping
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.seeding import stream


def aclc(statistics: ClientStatistics) -> Plan:
    """Plan a model for each cluster of clients with like weights. Every rank must call it."""
    settings = solve_weights(statistics)
    plan = statistics.world.on_root(partial(_cluster, statistics, settings))
    statistics.keep_profiles("aclc", plan.groups, statistics.config.plan.divergence)
    return plan


def _cluster(statistics: ClientStatistics, settings: dict[str, Any]) -> Plan:
    """On rank 0: return the plan of the clusters of α*."""
    config = statistics.config.plan
    weights = statistics.arrays["weights"]
    count = wanted_group_count(config)
    if count is None:  # ACLC must be told a number, so it takes that which modularity finds
        rng = stream(statistics.config.seed, "grouping")
        count = count_groups(group_rows(weights, count=None, rng=rng))
    grouping = group_by_clustering(weights, count=count, **config.aclc.model_dump())
    return plan_from_grouping(grouping, weights, statistics.federation.names, settings)


METHOD = Method(
    aclc,
    needs=lambda _: Needs(weights=True, max_clients=2000, groups=True),
    joinable=True,
    recommends=True,
    reads=("plan.aclc",),
    private="example",
    preference=4,
)
