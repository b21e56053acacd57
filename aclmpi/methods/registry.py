"""Every method, by the name that a config gives it."""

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
    ifca,
    personalized,
)
from aclmpi.methods.method import Method
from aclmpi.storage.stored import StoredRun

METHODS: dict[str, Method] = {
    "local": baselines.LOCAL,
    "centralized": baselines.CENTRALIZED,
    "finetuned": baselines.FINETUNED,
    "true-groups": baselines.TRUE_GROUPS,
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


def joinable() -> list[str]:
    """The outputs that have a model for a new client, the preferred first."""
    ranked = sorted(METHODS.items(), key=lambda entry: -entry[1].preference)
    return [
        output
        for name, method in ranked
        for output in ([name] if method.joinable is True else method.joinable or ())
    ]


def answering(run: StoredRun, wanted: str | None = None) -> str:
    """The method of a run that was asked for, or else its preferred one. Scores have no say."""
    if wanted is None:
        return max(reversed(run.config.methods), key=lambda name: METHODS[name].preference)
    if (name := wanted.strip().lower()) not in run.methods:
        raise InputError(f"{run.path} has no method '{wanted}'. {suggest(name, run.methods)}")
    return name
