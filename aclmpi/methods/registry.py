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


def method_of(name: str) -> Method:
    if re.fullmatch(r"[\w.]+:[\w.]+", name):
        return plugged(name)
    if name not in METHODS:
        raise InputError(f"methods: there is no '{name}'. {suggest(name, METHODS)}")
    return METHODS[name]


def joinable(names: Iterable[str] = METHODS) -> list[str]:
    """Of these methods, the outputs that have a model for a new client, the preferred first."""
    ranked = sorted(
        ((name, method_of(name)) for name in names), key=lambda entry: -entry[1].preference
    )
    return [
        output
        for name, method in ranked
        for output in ([name] if method.joinable is True else method.joinable or ())
    ]


def answering(run: StoredRun, wanted: str | None = None) -> str:
    """The method of a run that was asked for, or else its preferred one. Scores have no say."""
    if wanted is None:
        return max(reversed(run.config.methods), key=lambda name: method_of(name).preference)
    if (
        name := wanted if ":" in wanted else wanted.strip().lower().replace("_", "-")
    ) not in run.methods:
        raise InputError(f"{run.path} has no method '{wanted}'. {suggest(name, run.methods)}")
    return name
