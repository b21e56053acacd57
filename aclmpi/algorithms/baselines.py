"""The methods that need no divergence."""

from dataclasses import replace

import numpy as np

from aclmpi.algorithms.plan import Plan, by_size
from aclmpi.algorithms.survey import Survey
from aclmpi.errors import InputError


def local(survey: Survey) -> Plan:
    """Each client alone."""
    groups = np.arange(len(survey.sizes))
    return Plan(groups, by_size(groups, survey.sizes))


def centralized(survey: Survey) -> Plan:
    """One model on all examples."""
    groups = np.zeros(len(survey.sizes), np.int64)
    return Plan(groups, by_size(groups, survey.sizes))


def finetuned(survey: Survey) -> Plan:
    """The centralized model, tuned by each client alone."""
    return replace(local(survey), warm=True, brief=True)


def true_groups(survey: Survey) -> Plan:
    """The groups that the split or the shift planted: what a perfect planner would find."""
    groups = survey.federation.true_groups
    if groups is None:
        raise InputError(
            "The method true-groups needs planted groups. Use data.split: planted or a "
            "data.shift, or remove the method."
        )
    return Plan(groups, by_size(groups, survey.sizes))
