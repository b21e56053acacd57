"""A model for each client, trained on its own row of α*."""

import numpy as np
from scipy.sparse import csr_array

from aclmpi.algorithms.plan import Plan
from aclmpi.algorithms.recipe import recipe
from aclmpi.algorithms.survey import Survey


def personalized(survey: Survey) -> Plan:
    chosen = recipe(survey)

    def solve() -> Plan:
        weights = survey.arrays["weights"].astype(np.float64)
        weights /= weights.sum(1, keepdims=True)
        return Plan(np.arange(len(weights)), csr_array(weights), details=chosen)

    return survey.world.on_root(solve)
