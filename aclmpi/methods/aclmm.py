"""ACLMM: a model for each group of a partition that maximises modularity."""

from functools import partial
from typing import Any

from aclmpi.methods.method import Method, Needs
from aclmpi.planning.collaboration import solve_weights, wanted_group_count
from aclmpi.planning.grouping.aclmm import group_by_sdp, group_without_sdp
from aclmpi.planning.grouping.solvers import MAX_INTERIOR_POINT
from aclmpi.planning.plan import Plan, plan_from_grouping
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.seeding import stream

# Up to so many clients, `plan.planner: auto` solves the paper's semidefinite program.
SDP_CLIENTS = 200


def aclmm(statistics: ClientStatistics) -> Plan:
    """Plan a model for each group of clients that draw on each other. Every rank must call it."""
    settings = solve_weights(statistics)
    plan = statistics.world.on_root(partial(_partition, statistics, settings))
    statistics.keep_profiles("aclmm", plan.groups, statistics.config.plan.divergence)
    return plan


def _partition(statistics: ClientStatistics, settings: dict[str, Any]) -> Plan:
    """On rank 0: return the plan of the groups that the config's planner finds in α*."""
    config = statistics.config.plan
    weights = statistics.arrays["weights"]
    sizes = statistics.sizes
    count = wanted_group_count(config)
    rng = stream(statistics.config.seed, "grouping")

    if config.planner == "sdp" or (config.planner == "auto" and len(sizes) <= SDP_CLIENTS):
        solver = _choose_sdp_solver(statistics)
        grouping = group_by_sdp(weights, sizes, count=count, solver=solver, rng=rng)
    else:
        grouping = group_without_sdp(weights, sizes, count=count, rng=rng)
        if config.planner == "auto":
            note = f"Above {SDP_CLIENTS} clients, the large planner takes over from the SDP."
            grouping.notes.append(note)
    return plan_from_grouping(grouping, weights, statistics.federation.names, settings)


def _choose_sdp_solver(statistics: ClientStatistics) -> str:
    """Return the user's solver, or else SCS for a program too large for an interior-point one."""
    is_large = len(statistics.sizes) > MAX_INTERIOR_POINT
    if statistics.config.plan.solver == "auto" and is_large:
        return "scs"
    return statistics.choose_solver()


METHOD = Method(
    aclmm,
    needs=lambda _: Needs(weights=True, sdp=True, groups=True),
    joinable=True,
    recommends=True,
    reads=("plan.planner",),
    private="example",
    preference=5,
)
