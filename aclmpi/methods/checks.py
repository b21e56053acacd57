"""What the methods cannot do, refused before any work; and the settings that they ignore."""

from collections.abc import Collection, Iterable

from aclmpi.config import Config, MethodEntry, ModelConfig, differences
from aclmpi.config.schema import PlanConfig
from aclmpi.errors import LONG_LISTING, InputError, listing
from aclmpi.methods.method import Needs
from aclmpi.methods.partial.registry import MEMBERS
from aclmpi.methods.registry import METHODS, method_of, needs_of
from aclmpi.methods.training import STEPWISE_KEYS, InRounds
from aclmpi.tasks.registry import check_task

MAX_PLANNED_CLIENTS = 12_000
MAX_SOLVED_CLIENTS = 500
MAX_SUMMARY_CELLS = 250_000
# A method's further jobs and outputs are named after it, with one of these or a member's key.
RESERVED_SUFFIXES = ("base", "global", *MEMBERS)


def check_methods(config: Config) -> None:
    """Raise InputError if the config's methods are unknown, or do not go with its other keys.

    The config must have passed `find_plug_ins`.
    """
    check_task(config.data)
    for name in config.methods:
        if config.methods.count(name) > 1:
            raise InputError(
                f"methods: '{name}' is listed twice. List it once, or give it a label."
            )
        _check_entry(config.entry(name), config)
    if config.models:
        _check_mixed_architectures(config)
    for name in config.methods:
        method = method_of(config, name)
        own_config = config.for_method(name)
        needs_count = method.groups_from_training and method.needs(own_config).groups
        if needs_count and own_config.plan.groups == "auto":
            raise InputError(
                f"{name} needs its number of models. Set plan.groups, such as plan.groups=4."
            )
        if isinstance(method.training, InRounds):  # which checks its options
            method.training.create_method(own_config, config.entry(name))


def _check_entry(entry: MethodEntry, config: Config) -> None:
    """Refuse an unknown method, a label that would mislead, and settings that it cannot take."""
    method = method_of(config, entry.key)
    if entry.key != entry.name and entry.key in METHODS:
        raise InputError(f"methods: the label '{entry.key}' is another method's name. Change it.")
    for other in config.methods:
        if entry.key in [f"{other}-{suffix}" for suffix in RESERVED_SUFFIXES]:
            raise InputError(
                f"methods: {other} may need the name '{entry.key}'. Change that label."
            )
    if entry.options and not method.training.takes_options:
        raise InputError(
            f"methods: {entry.key} takes no options. Give its settings under train or plan."
        )
    train = config.for_method(entry.key).train
    if train.compress and train.local_steps > 1:
        raise InputError(
            "train.compress shrinks each step's sum, and train.local_steps leaves it out. Keep one."
        )
    if entry.settings and config.privacy:
        raise InputError(
            f"Under privacy, {entry.key} cannot have settings of its own, since one budget is "
            "planned for all methods. Set them outside 'methods'."
        )


def _check_mixed_architectures(config: Config) -> None:
    if config.model != ModelConfig(backbone=config.model.backbone):
        raise InputError(
            "Both 'model' and 'models' are set. Keep 'models' only to mix architectures."
        )
    averaging = [name for name in config.methods if method_of(config, name).averages_weights]
    if averaging:
        others = ", ".join(name for name, method in METHODS.items() if not method.averages_weights)
        raise InputError(
            f"'models' mixes architectures, so {listing(averaging)} cannot share weights. "
            f"Use any of {others}; or give one 'model'."
        )
    if config.plan.pooling == "partial":
        raise InputError("plan.pooling: partial has networks of its own. Remove it, or 'models'.")
    if config.plan.features == "learned":
        raise InputError(
            "plan.features: learned needs one 'model' for all. Use random or pretrained."
        )


def unread_settings(config: Config) -> list[str]:
    """Return notes on the keys that were changed and that no method looks at, if there are any."""
    notes = _note_unread(config, _changed_keys(config))
    for entry in config.entries:
        own_keys = differences(config.as_dict(), config.for_method(entry.key).as_dict())
        notes += _note_unread(alone(config, entry.key), _keys_of(own_keys))
    return notes


def alone(config: Config, method: str) -> Config:
    """Return the config of a run of this one method, with its own settings."""
    return config.for_method(method).with_entries([config.entry(method)])


def keys_read(config: Config, keys: Iterable[str]) -> list[str]:
    """Return those of the dotted `keys` that any of the config's methods looks at."""
    unread = _unread_training_keys(config) | _unread_planning_keys(config)
    return [key for key in keys if not _is_under(key, unread)]


def _note_unread(config: Config, changed: list[str]) -> list[str]:
    read = keys_read(config, changed)
    keys = [key for key in changed if key not in read]
    if not keys:
        return []
    methods = listing(config.methods, LONG_LISTING)
    return [f"No effect, since {methods} never read them: {listing(keys, LONG_LISTING)}."]


def _unread_training_keys(config: Config) -> set[str]:
    """Return the keys and sections that some method declares, and that this run has no use for."""
    unread: set[str] = set()
    for method in METHODS.values():
        unread.update(method.reads, method.training.reads)
    for name in config.methods:
        method = method_of(config, name)
        unread.difference_update(method.reads, method.training.reads)
    if config.plan.features == "learned":  # the warm-up trains in steps
        unread.difference_update(STEPWISE_KEYS)
    if config.privacy:  # which has an optimiser of its own, and takes every example at every step
        unread |= set(STEPWISE_KEYS) - {"train.steps", "train.lr"}
        if config.model.name == "auto":
            unread.add("train.lr")
    return unread


def _unread_planning_keys(config: Config) -> set[str]:
    needs = needs_of(config).values()
    unread = set()
    if not any(need.weights for need in needs):
        unread |= {"plan.capacity", "plan.solver", "plan.weights"}
    if not any(need.compares_clients for need in needs):
        unread.add("plan.divergence")
    if not any(need.groups for need in needs):
        unread.add("plan.groups")
    return unread


def _changed_keys(config: Config) -> list[str]:
    """Return the keys of `plan`, `train` and `fed` that are not at their defaults."""
    sections = ("plan", "train", "fed")
    defaults = {section: Config.model_fields[section].default for section in sections}
    return _keys_of(differences(config.model_copy(update=defaults).as_dict(), config.as_dict()))


def _keys_of(phrases: list[str]) -> list[str]:
    return [phrase.split()[0] for phrase in phrases]  # each begins with its key


def _is_under(key: str, keys_and_sections: Collection[str]) -> bool:
    return any(key == each or key.startswith(f"{each}.") for each in keys_and_sections)


def check_limits(config: Config, clients: int, classes: int = 1) -> None:
    """Raise InputError for what is too large to plan, before the work that would show it."""
    plan = config.plan
    needs = needs_of(config)
    _check_client_count(plan, needs, clients)
    if _makes_summaries(plan, needs.values()) and clients * classes > MAX_SUMMARY_CELLS:
        raise InputError(
            f"Summaries take at most {MAX_SUMMARY_CELLS:,} clients × classes, and there are "
            f"{clients:,} × {classes}. Merge clients or classes, or use aclmm with label-js."
        )
    for name, need in needs.items():
        groups = config.for_method(name).plan.groups
        if need.groups and groups != "auto" and groups > clients:
            raise InputError(
                f"plan.groups is {groups}, and there are only {clients} clients. "
                "Ask for fewer groups, or for auto."
            )


def _check_client_count(plan: PlanConfig, needs: dict[str, Needs], clients: int) -> None:
    compares = any(need.compares_clients for need in needs.values())
    if compares or any(need.summaries for need in needs.values()):
        fix = "Merge small clients, or plan a part"
        _check_at_most(MAX_PLANNED_CLIENTS, clients, what="Planning", fix=fix)
    for name, need in needs.items():
        if need.max_clients:
            _check_at_most(need.max_clients, clients, what=name, fix="Use aclmm or auto")
    if compares and plan.weights == "conic":
        what = "plan.weights: conic"
        _check_at_most(MAX_SOLVED_CLIENTS, clients, what=what, fix="Use closed-form")
    if plan.planner == "sdp" and any(need.sdp for need in needs.values()):
        _check_at_most(MAX_SOLVED_CLIENTS, clients, what="plan.planner: sdp", fix="Use auto")


def _check_at_most(most: int, clients: int, *, what: str, fix: str) -> None:
    if clients > most:
        raise InputError(
            f"{what} takes at most {most:,} clients, and there are {clients:,}. {fix}."
        )


def _makes_summaries(plan: PlanConfig, needs: Collection[Needs]) -> bool:
    """Return whether planning summarises each client's examples of each class."""
    if any(need.summaries for need in needs):
        return True
    counts_suffice = plan.divergence == "label-js" and plan.capacity != "auto"
    return any(need.compares_clients for need in needs) and not counts_suffice
