"""The methods. Each is a function that returns a plan, and every rank must call it."""

from collections.abc import Callable
from dataclasses import replace

from aclmpi.algorithms import baselines, fedhenn_hetero
from aclmpi.algorithms.aclc import aclc
from aclmpi.algorithms.aclmm import aclmm
from aclmpi.algorithms.auto import auto
from aclmpi.algorithms.fedavg import FedAvg
from aclmpi.algorithms.fedhenn import GLOBAL, FedHenn
from aclmpi.algorithms.fedprox import FedProx
from aclmpi.algorithms.fedrep import FedRep
from aclmpi.algorithms.ifca import Ifca
from aclmpi.algorithms.personalized import personalized
from aclmpi.algorithms.plan import Plan
from aclmpi.algorithms.survey import Survey
from aclmpi.training.rounds import RoundMethod

METHODS: dict[str, Callable[[Survey], Plan]] = {
    "local": baselines.local,
    "centralized": baselines.centralized,
    "finetuned": baselines.finetuned,
    "true-groups": baselines.true_groups,
    "personalized": personalized,
    "aclmm": aclmm,
    "aclc": aclc,
    "auto": auto,
    "fedavg": baselines.centralized,
    "fedprox": baselines.centralized,
    "fedrep": baselines.local,
    "ifca": baselines.centralized,
    "fedhenn": baselines.local,
    "fedhenn-hetero": fedhenn_hetero.plan,
}
# These train in rounds, by the class that is named. The others share the weighted trainer.
IN_ROUNDS: dict[str, type[RoundMethod]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedrep": FedRep,
    "ifca": Ifca,
    "fedhenn": FedHenn,
    "fedhenn-hetero": fedhenn_hetero.FedHennHetero,
}


def make_plans(survey: Survey) -> dict[str, Plan]:
    """Collective. Every method's plan, with `label_prior` settled."""
    plans = {}
    for method in survey.config.methods:
        plan = METHODS[method](survey)
        if plan.label_prior is None:
            plan = replace(plan, label_prior=survey.config.train.label_prior)
        for note in plan.notes:
            survey.say(f"{method}: {note}")
        plans[method] = plan
        if method == "fedhenn":
            plans[GLOBAL] = replace(baselines.centralized(survey), label_prior=plan.label_prior)
    return plans
