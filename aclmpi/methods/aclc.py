"""ACLC: a model for each cluster of the rows of α*."""

from aclmpi.methods.method import Method, Needs
from aclmpi.planning.collaboration import recipe
from aclmpi.planning.grouping.aclc import by_clustering
from aclmpi.planning.grouping.many_clients import group_rows
from aclmpi.planning.plan import Plan, from_grouping
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.seeding import stream


def aclc(statistics: ClientStatistics) -> Plan:
    chosen, config = recipe(statistics), statistics.config.plan

    def solve() -> Plan:
        weights, count = statistics.arrays["weights"], config.groups
        if count == "auto":
            count = (
                int(group_rows(weights, None, stream(statistics.config.seed, "grouping")).max()) + 1
            )
        grouping = by_clustering(weights, count, **config.aclc.model_dump())
        return from_grouping(grouping, weights, statistics.federation.names, chosen)

    plan = statistics.world.on_root(solve)
    statistics.keep_profiles("aclc", plan.groups, config.divergence)
    return plan


METHOD = Method(
    aclc,
    needs=lambda _: Needs(weights=True, max_clients=2000, groups=True),
    joinable=True,
    recommends=True,
    reads=("plan.aclc",),
    private="example",
    preference=4,
)
