"""The methods. Each is a function that returns a plan, and every rank must call it."""

from collections.abc import Callable
from dataclasses import replace

from aclmpi.algorithms import baselines
from aclmpi.algorithms.aclc import aclc
from aclmpi.algorithms.aclmm import aclmm
from aclmpi.algorithms.auto import auto
from aclmpi.algorithms.personalized import personalized
from aclmpi.algorithms.plan import Plan
from aclmpi.algorithms.survey import Survey
from aclmpi.config import Config
from aclmpi.errors import InputError, suggest

METHODS: dict[str, Callable[[Survey], Plan]] = {
    "local": baselines.local,
    "centralized": baselines.centralized,
    "finetuned": baselines.finetuned,
    "true-groups": baselines.true_groups,
    "personalized": personalized,
    "aclmm": aclmm,
    "aclc": aclc,
    "auto": auto,
}
MAX_PLANNED = 12_000
MAX_SUMMARY_CELLS = 250_000


def check_methods(config: Config) -> None:
    for method in config.methods:
        if method not in METHODS:
            raise InputError(f"methods: there is no '{method}'. {suggest(method, METHODS)}")
        if config.methods.count(method) > 1:
            raise InputError(f"methods: '{method}' is listed twice. List it once.")


def check_limits(config: Config, clients: int, classes: int = 1) -> None:
    """Refuse what cannot be planned, before the work that would show it."""
    methods, plan = set(config.methods), config.plan
    paper = methods & {"personalized", "aclmm", "aclc"}
    limits = [
        (
            paper or "auto" in methods,
            MAX_PLANNED,
            "Planning",
            "Merge small clients, or plan a part",
        ),
        ("personalized" in methods, 2000, "personalized", "Use aclmm or auto"),
        ("aclc" in methods, 2000, "aclc", "Use aclmm or auto"),
        (paper and plan.weights == "conic", 500, "plan.weights: conic", "Use closed-form"),
        ("aclmm" in methods and plan.planner == "sdp", 500, "plan.planner: sdp", "Use auto"),
    ]
    for applies, most, what, fix in limits:
        if applies and clients > most:
            raise InputError(
                f"{what} takes at most {most:,} clients, and there are {clients:,}. {fix}."
            )
    summarised = "auto" in methods or (
        paper and (plan.divergence != "label-js" or plan.capacity == "auto")
    )
    if summarised and clients * classes > MAX_SUMMARY_CELLS:
        raise InputError(
            f"Summaries take at most {MAX_SUMMARY_CELLS:,} clients × classes, and there are "
            f"{clients:,} × {classes}. Merge clients or classes, or use aclmm with label-js."
        )
    if methods & {"aclmm", "aclc"} and plan.groups != "auto" and plan.groups > clients:
        raise InputError(
            f"plan.groups is {plan.groups}, and there are only {clients} clients. "
            "Ask for fewer groups, or for auto."
        )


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
    return plans
