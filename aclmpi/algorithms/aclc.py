"""ACLC: a model for each cluster of the rows of α*."""

from aclmpi.algorithms.plan import Plan, from_grouping
from aclmpi.algorithms.recipe import recipe
from aclmpi.algorithms.survey import Survey
from aclmpi.collaboration.aclc import by_clustering
from aclmpi.collaboration.large import group_rows
from aclmpi.seeding import stream


def aclc(survey: Survey) -> Plan:
    chosen, config = recipe(survey), survey.config.plan

    def solve() -> Plan:
        weights, count = survey.arrays["weights"], config.groups
        if count == "auto":
            count = int(group_rows(weights, None, stream(survey.config.seed, "grouping")).max()) + 1
        grouping = by_clustering(weights, count, **config.aclc.model_dump())
        return from_grouping(grouping, weights, survey.federation.names, chosen)

    plan = survey.world.on_root(solve)
    survey.keep_profiles("aclc", plan.groups, config.divergence)
    return plan
