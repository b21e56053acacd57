"""A model for each client, trained on its own row of α*."""

import numpy as np
from scipy.sparse import csr_array

from aclmpi.methods.method import Method, Needs
from aclmpi.planning.collaboration import recipe
from aclmpi.planning.plan import Plan
from aclmpi.planning.statistics.clients import ClientStatistics


def personalized(statistics: ClientStatistics) -> Plan:
    chosen = recipe(statistics)

    def solve() -> Plan:
        weights = statistics.arrays["weights"].astype(np.float64)
        weights /= weights.sum(1, keepdims=True)
        return Plan(np.arange(len(weights)), csr_array(weights), details=chosen)

    return statistics.world.on_root(solve)


METHOD = Method(
    personalized,
    needs=lambda _: Needs(weights=True, max_clients=2000),
    private="example",
    preference=3,
)
