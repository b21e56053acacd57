"""Every method, by the name that a config gives it."""

import re
from collections.abc import Iterable

from aclmpi.errors import InputError, suggest
from aclmpi.methods import (
    aclc,
    aclmm,
    auto,
    baselines,
    fedavg,
    fedhenn,
    fedhenn_hetero,
    fedprox,
    fedrep,
    given,
    ifca,
    personalized,
)
from aclmpi.methods.method import Method
from aclmpi.methods.plugged import plugged
from aclmpi.storage.stored import StoredRun

METHODS: dict[str, Method] = {
    "local": baselines.LOCAL,
    "centralized": baselines.CENTRALIZED,
    "finetuned": baselines.FINETUNED,
    "true-groups": baselines.TRUE_GROUPS,
    "given": given.METHOD,
    "personalized": personalized.METHOD,
    "aclmm": aclmm.METHOD,
    "aclc": aclc.METHOD,
    "auto": auto.METHOD,
    "fedavg": fedavg.METHOD,
    "fedprox": fedprox.METHOD,
    "fedrep": fedrep.METHOD,
    "ifca": ifca.METHOD,
    "fedhenn": fedhenn.METHOD,
    "fedhenn-hetero": fedhenn_hetero.METHOD,
}

# A user's method is named "module:function".
PLUG_IN_NAME = r"[\w.]+:[\w.]+"


def method_of(name: str) -> Method:
    """Return the built-in method or the plug-in of this name, or raise InputError."""
    if re.fullmatch(PLUG_IN_NAME, name):
        return plugged(name)
    if name not in METHODS:
        raise InputError(f"methods: there is no '{name}'. {suggest(name, METHODS)}")
    return METHODS[name]


def joinable(names: Iterable[str] = METHODS) -> list[str]:
    """Return the outputs of these methods that have a model for a new client, preferred first."""
    outputs: list[str] = []
    for name in sorted(names, key=_preference, reverse=True):
        outputs += method_of(name).joinable_outputs(name)
    return outputs


def answering(run: StoredRun, wanted: str | None = None) -> str:
    """Return the name of a run's method that was asked for, or else of its preferred one.

    Scores have no say. Of methods that are equally preferred, the last in the config answers.
    """
    if wanted is None:
        return max(reversed(run.config.methods), key=_preference)
    is_plug_in = ":" in wanted
    name = wanted if is_plug_in else wanted.strip().lower().replace("_", "-")
    if name not in run.methods:
        raise InputError(f"{run.path} has no method '{wanted}'. {suggest(name, run.methods)}")
    return name


def _preference(name: str) -> int:
    return method_of(name).preference
