"""A user's method: `function(sizes, divergence) -> (groups, weights)`."""

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from aclmpi.errors import InputError
from aclmpi.methods.method import Method, Needs
from aclmpi.planning.plan import Plan
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.plugins import blamed


def plugged(name: str) -> Method:
    needs = Needs(divergence=True)
    return Method(
        partial(_plan, name), needs=lambda _: needs, joinable=True, private="example", preference=2
    )


def _plan(name: str, statistics: ClientStatistics) -> Plan:
    kind, sizes = statistics.config.plan.divergence, statistics.sizes
    divergence = statistics.divergence(kind)

    def solve() -> Plan:
        statistics.arrays[f"{name}/divergence"] = divergence
        advice = "It takes (sizes, divergence), and returns (groups, weights)."
        with blamed(f"The method {name}", advice):
            groups, weights = statistics.code.find(name)(sizes.copy(), divergence.astype(float))
            weights = weights.toarray() if issparse(weights) else weights
            found = _checked(name, np.asarray(groups), np.asarray(weights, float), len(sizes))
        return Plan(*found, details={"divergence": kind})

    plan = statistics.world.on_root(solve)
    statistics.keep_profiles(name, plan.groups, kind)
    return plan


def _checked(name: str, groups: Any, weights: np.ndarray, clients: int) -> tuple[Any, csr_array]:
    """Without the models that no client has, and with rows that sum to 1."""

    def refuse(problem: str) -> InputError:
        return InputError(f"The method {name} returned {problem}. Correct that plug-in.")

    if groups.shape != (clients,) or groups.dtype.kind not in "biuf" or (groups % 1).any():
        raise refuse(f"groups of {groups.dtype} {groups.shape}, not {clients} whole numbers")
    if weights.ndim != 2 or weights.shape[1] != clients:
        raise refuse(f"weights of shape {weights.shape}, not (models, {clients})")
    if groups.min() < 0 or groups.max() >= len(weights):
        raise refuse(f"groups from {groups.min()} to {groups.max()}, for {len(weights)} models")
    used, numbers = np.unique(groups.astype(np.int64), return_inverse=True)
    rows = weights[used]
    if not (np.isfinite(rows).all() and (rows >= 0).all() and rows.any(1).all()):
        raise refuse("weights that are negative, not finite, or all 0 for a model")
    return numbers, csr_array(rows / rows.sum(1, keepdims=True))
