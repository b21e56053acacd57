"""A user's method: `function(sizes, divergence) -> (groups, weights)`."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array, issparse

from aclmpi.errors import InputError
from aclmpi.methods.method import Method, Needs
from aclmpi.planning.plan import Plan
from aclmpi.planning.statistics.clients import ClientStatistics
from aclmpi.plugins import blamed

ADVICE = "It takes (sizes, divergence), and returns (groups, weights)."


def plugged(name: str) -> Method:
    """Return the method that calls the user's function `module:name` for its plan."""
    return Method(
        partial(_plan, name),
        needs=lambda _: Needs(divergence=True),
        joinable=True,
        private="example",
        preference=2,
    )


def _plan(name: str, statistics: ClientStatistics) -> Plan:
    """Return the user's plan for the config's divergence. Every rank must call it."""
    divergence_name = statistics.config.plan.divergence
    divergence = statistics.gather_divergence(divergence_name)
    plan = statistics.world.on_root(partial(_call_user, name, statistics, divergence))
    statistics.keep_profiles(name, plan.groups, divergence_name)
    return plan


def _call_user(name: str, statistics: ClientStatistics, divergence: np.ndarray) -> Plan:
    """On rank 0: return the function's answer, without the models that no client has."""
    statistics.arrays[f"{name}/divergence"] = divergence
    with blamed(f"The method {name}", ADVICE):
        function = statistics.code.find(name)
        groups, weights = function(statistics.sizes.copy(), divergence.astype(float))
        if issparse(weights):
            weights = weights.toarray()
        groups = np.asarray(groups)
        weights = np.asarray(weights, float)
        problem = _find_problem(groups, weights, client_count=len(statistics.sizes))
        if problem:
            raise InputError(f"The method {name} returned {problem}. Correct that plug-in.")

    used_models, renumbered = np.unique(groups.astype(np.int64), return_inverse=True)
    used_weights = weights[used_models]
    normalised = csr_array(used_weights / used_weights.sum(1, keepdims=True))
    return Plan(renumbered, normalised, details={"divergence": statistics.config.plan.divergence})


def _find_problem(groups: np.ndarray, weights: np.ndarray, *, client_count: int) -> str | None:
    """Return what is wrong with the function's answer, if anything."""
    if groups.shape != (client_count,) or groups.dtype.kind not in "biuf" or (groups % 1).any():
        return f"groups of {groups.dtype} {groups.shape}, not {client_count} whole numbers"
    if weights.ndim != 2 or weights.shape[1] != client_count:
        return f"weights of shape {weights.shape}, not (models, {client_count})"
    if groups.min() < 0 or groups.max() >= len(weights):
        return f"groups from {groups.min()} to {groups.max()}, for {len(weights)} models"
    used = weights[np.unique(groups.astype(np.int64))]
    if not np.isfinite(used).all() or (used < 0).any() or not used.any(1).all():
        return "weights that are negative, not finite, or all 0 for a model"
    return None
