"""What the methods cannot do, refused before any work."""

from aclmpi.config import Config, ModelConfig, differences
from aclmpi.errors import InputError, listing
from aclmpi.methods.registry import METHODS, method_of

MAX_PLANNED = 12_000
MAX_SOLVED = 500
MAX_SUMMARY_CELLS = 250_000
STEPWISE_KEYS = (
    *("steps", "batch", "optimizer", "lr", "momentum", "schedule", "weight_decay"),
    *("gradient", "patience", "local_steps", "overlap"),
)


def check_methods(config: Config) -> None:
    for name in config.methods:
        method_of(name)
        if config.methods.count(name) > 1:
            raise InputError(f"methods: '{name}' is listed twice. List it once.")
    if config.models and config.model != ModelConfig(backbone=config.model.backbone):
        raise InputError(
            "Both 'model' and 'models' are set. Keep 'models' only to mix architectures."
        )
    sharing = [name for name in config.methods if method_of(name).averages_weights]
    if config.models and sharing:
        others = ", ".join(name for name, method in METHODS.items() if not method.averages_weights)
        raise InputError(
            f"'models' mixes architectures, so {listing(sharing)} cannot share weights. "
            f"Use any of {others}; or give one 'model'."
        )
    if config.models and config.plan.pooling == "partial":
        raise InputError("plan.pooling: partial has networks of its own. Remove it, or 'models'.")
    if config.models and config.plan.features == "learned":
        raise InputError(
            "plan.features: learned needs one 'model' for all. Use random or pretrained."
        )
    for name in config.methods:
        if method_of(name).groups_from_training and config.plan.groups == "auto":
            raise InputError(
                f"{name} needs its number of models. Set plan.groups, such as plan.groups=4."
            )


def unread_settings(config: Config) -> list[str]:
    """A note on the keys that were changed, and that none of the methods looks at."""
    methods = [method_of(name) for name in config.methods]
    needs = [method.needs(config) for method in methods]
    unread = {key for method in METHODS.values() for key in method.reads}
    unread -= {key for method in methods for key in method.reads}
    if not any(method.rounds for method in methods):
        unread.add("fed")
    if all(method.rounds for method in methods) and config.plan.features != "learned":
        unread |= {f"train.{key}" for key in STEPWISE_KEYS}
    if config.privacy:  # which has an optimiser of its own, and takes every example at every step
        unread |= {f"train.{key}" for key in STEPWISE_KEYS if key not in ("steps", "lr")}
        unread |= {"train.lr"} if config.model.name == "auto" else set()
    if not any(need.weights for need in needs):
        unread |= {f"plan.{key}" for key in ("capacity", "solver", "weights")}
    if not any(need.weights or need.divergence for need in needs):
        unread.add("plan.divergence")
    if not any(need.groups for need in needs):
        unread.add("plan.groups")
    usual = {section: Config.model_fields[section].default for section in ("plan", "train", "fed")}
    changes = differences(config.model_copy(update=usual).as_dict(), config.as_dict())
    keys = [change.split()[0] for change in changes]
    keys = [key for key in keys if any(f"{key}.".startswith(f"{each}.") for each in unread)]
    note = f"No effect, since {listing(config.methods, 20)} never read them: {listing(keys, 20)}."
    return [note] if keys else []


def check_limits(config: Config, clients: int, classes: int = 1) -> None:
    """Refuse what cannot be planned, before the work that would show it."""
    plan, needs = config.plan, {name: method_of(name).needs(config) for name in config.methods}
    weights = any(need.weights or need.divergence for need in needs.values())
    summaries = any(need.summaries for need in needs.values())
    sdp = any(need.sdp for need in needs.values()) and plan.planner == "sdp"
    limits = [
        ((weights or summaries) and MAX_PLANNED, "Planning", "Merge small clients, or plan a part"),
        *((need.max_clients, name, "Use aclmm or auto") for name, need in needs.items()),
        (
            weights and plan.weights == "conic" and MAX_SOLVED,
            "plan.weights: conic",
            "Use closed-form",
        ),
        (sdp and MAX_SOLVED, "plan.planner: sdp", "Use auto"),
    ]
    for most, what, fix in limits:
        if most and clients > most:
            raise InputError(
                f"{what} takes at most {most:,} clients, and there are {clients:,}. {fix}."
            )
    summaries |= weights and (plan.divergence != "label-js" or plan.capacity == "auto")
    if summaries and clients * classes > MAX_SUMMARY_CELLS:
        raise InputError(
            f"Summaries take at most {MAX_SUMMARY_CELLS:,} clients × classes, and there are "
            f"{clients:,} × {classes}. Merge clients or classes, or use aclmm with label-js."
        )
    if (
        any(need.groups for need in needs.values())
        and plan.groups != "auto"
        and plan.groups > clients
    ):
        raise InputError(
            f"plan.groups is {plan.groups}, and there are only {clients} clients. "
            "Ask for fewer groups, or for auto."
        )
