"""`personalized`: a model for each client, trained on its own row of α*."""

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from aclmpi.methods.method import Method, Needs
from aclmpi.planning.collaboration import solve_weights
from aclmpi.planning.plan import Plan
from aclmpi.planning.statistics.clients import ClientStatistics


def personalized(statistics: ClientStatistics) -> Plan:
    """Plan a model for each client, with its optimal weights. Every rank must call it."""
    settings = solve_weights(statistics)
    return statistics.world.on_root(partial(_plan_by_rows, statistics, settings))


def _plan_by_rows(statistics: ClientStatistics, settings: dict[str, Any]) -> Plan:
    """On rank 0: return the plan whose weights are α*, with rows that sum to 1 in float64."""
    weights = statistics.arrays["weights"].astype(np.float64)
    weights /= weights.sum(1, keepdims=True)
    return Plan(np.arange(len(weights)), csr_array(weights), details=settings)


METHOD = Method(
    personalized,
    needs=lambda _: Needs(weights=True, max_clients=2000),
    private="example",
    preference=3,
)
