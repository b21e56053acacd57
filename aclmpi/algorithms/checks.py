"""What the methods cannot do, refused before any work."""

from aclmpi.algorithms import METHODS
from aclmpi.config import Config, ModelConfig
from aclmpi.errors import InputError, listing, suggest

MAX_PLANNED = 12_000
MAX_SUMMARY_CELLS = 250_000


def check_methods(config: Config) -> None:
    for method in config.methods:
        if method not in METHODS:
            raise InputError(f"methods: there is no '{method}'. {suggest(method, METHODS)}")
        if config.methods.count(method) > 1:
            raise InputError(f"methods: '{method}' is listed twice. List it once.")
    if config.models and config.model != ModelConfig():
        raise InputError(
            "Both 'model' and 'models' are set. Keep 'models' only to mix architectures."
        )
    sharing = [method for method in config.methods if method not in ("local", "fedhenn-hetero")]
    if config.models and sharing:
        raise InputError(
            f"'models' mixes architectures, so {listing(sharing)} cannot share weights. "
            "Use methods: [local, fedhenn-hetero], or give one 'model'."
        )
    if config.models and config.plan.features == "learned":
        raise InputError(
            "plan.features: learned needs one 'model' for all. Use random or pretrained."
        )
    if "ifca" in config.methods and config.plan.groups == "auto":
        raise InputError("ifca needs its number of models. Set plan.groups, such as plan.groups=4.")


def check_limits(config: Config, clients: int, classes: int = 1) -> None:
    """Refuse what cannot be planned, before the work that would show it."""
    methods, plan = set(config.methods), config.plan
    if "fedhenn-hetero" in methods and config.fed.alignment.partners:
        methods.add("personalized")  # whose weights it uses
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
    if methods & {"aclmm", "aclc", "ifca"} and plan.groups != "auto" and plan.groups > clients:
        raise InputError(
            f"plan.groups is {plan.groups}, and there are only {clients} clients. "
            "Ask for fewer groups, or for auto."
        )
