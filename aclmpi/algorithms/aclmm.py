"""ACLMM: a model for each group of a partition that maximises modularity."""

from aclmpi.algorithms.plan import Plan, from_grouping
from aclmpi.algorithms.recipe import recipe
from aclmpi.algorithms.survey import Survey
from aclmpi.collaboration.aclmm import by_rows, by_sdp
from aclmpi.seeding import stream

SDP_CLIENTS = 200


def aclmm(survey: Survey) -> Plan:
    chosen, config, sizes = recipe(survey), survey.config.plan, survey.sizes

    def solve() -> Plan:
        weights, rng = survey.arrays["weights"], stream(survey.config.seed, "grouping")
        count = None if config.groups == "auto" else config.groups
        if config.planner == "sdp" or (config.planner == "auto" and len(sizes) <= SDP_CLIENTS):
            grouping = by_sdp(weights, sizes, count, survey.solver, rng)
        else:
            grouping = by_rows(weights, sizes, count, rng)
            if config.planner == "auto":
                note = f"Above {SDP_CLIENTS} clients, the large planner takes over from the SDP."
                grouping.notes.append(note)
        return from_grouping(grouping, weights, survey.federation.names, chosen)

    plan = survey.world.on_root(solve)
    survey.keep_profiles("aclmm", plan.groups, config.divergence)
    return plan
