"""ACLMM: a model for each group of a partition that maximises modularity."""

from aclmpi.methods.method import Method, Needs
from aclmpi.planning.collaboration import recipe
from aclmpi.planning.grouping.aclmm import by_rows, by_sdp
from aclmpi.planning.grouping.solvers import MAX_INTERIOR_POINT
from aclmpi.planning.plan import Plan, from_grouping
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.seeding import stream

SDP_CLIENTS = 200


def aclmm(statistics: ClientStatistics) -> Plan:
    chosen, config, sizes = recipe(statistics), statistics.config.plan, statistics.sizes

    def solve() -> Plan:
        weights, rng = statistics.arrays["weights"], stream(statistics.config.seed, "grouping")
        count = None if config.groups == "auto" else config.groups
        if config.planner == "sdp" or (config.planner == "auto" and len(sizes) <= SDP_CLIENTS):
            large = config.solver == "auto" and len(sizes) > MAX_INTERIOR_POINT
            grouping = by_sdp(weights, sizes, count, "scs" if large else statistics.solver, rng)
        else:
            grouping = by_rows(weights, sizes, count, rng)
            if config.planner == "auto":
                note = f"Above {SDP_CLIENTS} clients, the large planner takes over from the SDP."
                grouping.notes.append(note)
        return from_grouping(grouping, weights, statistics.federation.names, chosen)

    plan = statistics.world.on_root(solve)
    statistics.keep_profiles("aclmm", plan.groups, config.divergence)
    return plan


METHOD = Method(
    aclmm,
    needs=lambda _: Needs(weights=True, sdp=True, groups=True),
    joinable=True,
    recommends=True,
    reads=("plan.planner",),
    private="example",
    preference=5,
)
