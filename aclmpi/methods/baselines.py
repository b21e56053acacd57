"""The methods that need no divergence: what the others are compared with."""

from dataclasses import replace

import numpy as np

from aclmpi.errors import InputError
from aclmpi.methods.method import Method
from aclmpi.planning.plan import Plan, weights_by_size
from aclmpi.planning.statistics.clients import ClientStatistics


def local(statistics: ClientStatistics) -> Plan:
    """Plan a model for each client, trained on its own examples alone."""
    groups = np.arange(len(statistics.sizes))
    return Plan(groups, weights_by_size(groups, statistics.sizes))


def centralized(statistics: ClientStatistics) -> Plan:
    """Plan one model, trained on all examples alike."""
    groups = np.zeros(len(statistics.sizes), np.int64)
    return Plan(groups, weights_by_size(groups, statistics.sizes))


def finetuned(statistics: ClientStatistics) -> Plan:
    """Plan a copy of the centralized model for each client, which tunes it briefly."""
    return replace(local(statistics), warm=True, brief=True)


def true_groups(statistics: ClientStatistics) -> Plan:
    """Plan a model for each group that the split or shift planted, as a perfect planner would."""
    groups = statistics.federation.true_groups
    if groups is None:
        raise InputError(
            "The method true-groups needs planted groups. Use data.split: planted or a "
            "data.shift, or remove the method."
        )
    return Plan(groups, weights_by_size(groups, statistics.sizes))


LOCAL = Method(local, private="example")
CENTRALIZED = Method(centralized, pools_all=True, joinable=True, private="example", preference=1)
FINETUNED = Method(finetuned, preference=2, reads=("train.finetune_steps", "train.finetune_lr"))
TRUE_GROUPS = Method(true_groups, private="example")
