"""What privacy and disclosure control rule out, and what the methods ask of a privacy budget."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from aclmpi.config import Config, TrainConfig
from aclmpi.errors import LONG_LISTING, InputError, listing
from aclmpi.methods.registry import METHODS, method_of, needs_of
from aclmpi.plugins import brief
from aclmpi.privacy.budget import Uses
from aclmpi.privacy.clipping import PerExample
from aclmpi.tasks.task import Task

MAX_PLANNED_CLIENTS = 1000
UNPROTECTED = "would send or store what no noise protects"
MOVES_CLIENTS = "train.placement: auto would let other ranks read a client"


def check_private(config: Config) -> None:
    """Raise InputError if a method or a setting would break the config's promise to the clients.

    It is called before any data is read.
    """
    if config.privacy:
        _check_privacy(config, config.privacy.unit)
    if config.disclosure:
        _check_disclosure(config)


def _check_disclosure(config: Config) -> None:
    for name in config.methods:
        sends_rows = method_of(config, name).sends_rows
        if sends_rows and sends_rows(config.for_method(name)):
            raise InputError(
                f"Under disclosure, {name} would send clients' raw examples to each other. Set "
                "fed.alignment.path to a file of public examples, or remove the method."
            )
        discloses = method_of(config, name).discloses
        if discloses:
            raise InputError(f"Under disclosure, {name} would send {discloses}. Remove the method.")
    if ":" in config.plan.divergence:
        raise InputError(
            f"Under disclosure, plan.divergence: {config.plan.divergence} is a plug-in, which "
            "could send any row. Use a built-in divergence."
        )
    if _lets_clients_move(config.train):
        raise InputError(f"Under disclosure, {MOVES_CLIENTS}. Remove that setting.")


def _lets_clients_move(train: TrainConfig) -> bool:
    """Return whether the user asked for a placement in which ranks read each other's clients."""
    return "placement" in train.model_fields_set and train.placement != "fixed"


def _check_privacy(config: Config, unit: str) -> None:
    unfit = [name for name in config.methods if method_of(config, name).private != unit]
    if unfit:
        fit = [name for name, method in METHODS.items() if method.private == unit]
        raise InputError(
            f"{listing(unfit)} cannot be made private with unit '{unit}'. "
            f"Use: {listing(fit, LONG_LISTING)}."
        )
    problem = _unprotected_setting(config) or _unsupported_setting(config, unit)
    if problem:
        raise InputError(f"Under privacy, {problem}. Remove that setting.")


def _unprotected_setting(config: Config) -> str | None:
    """Describe the first setting that would compute from the examples outside the vault."""
    plan = config.plan
    is_plug_in = ":" in plan.divergence
    if plan.divergence == "gradient" or is_plug_in:
        return f"plan.divergence: {plan.divergence} {UNPROTECTED}"
    if plan.capacity == "auto":
        return f"plan.capacity: auto {UNPROTECTED}"
    if plan.features != "random":
        return f"plan.features: {plan.features} {UNPROTECTED}"
    if plan.pooling == "partial":
        return f"plan.pooling: partial {UNPROTECTED}"
    if config.train.patience:
        return f"train.patience {UNPROTECTED}"
    return None


def _unsupported_setting(config: Config, unit: str) -> str | None:
    """Describe the first other setting that does not go with privacy for this unit."""
    train = config.train
    if _lets_clients_move(train):
        return MOVES_CLIENTS
    if unit == "client" and config.trust == "host":
        return "privacy.trust: host cannot go with unit 'client', whose noise is added once for all"
    if unit == "client" and config.data.expect:
        return "data.expect would store which clients took part, which unit 'client' hides"
    if config.data.evaluate != "test":
        return "data.evaluate: validation would expose training examples"
    if config.data.memory:
        return "data.memory is not there, since the vault holds all rows in memory"
    if config.fed.alignment.path:
        return "fed.alignment.path is for FedHeNN, which cannot be private"
    if train.label_prior and unit != "example":
        return "train.label_prior would store each client's labels"
    if train.augment and unit == "example":
        return "train.augment is not there for private examples"
    if train.compress:
        return "train.compress would keep a part of each gradient from its noise"
    if config.models:
        return "'models' cannot mix architectures"
    if config.model.lora:
        return "model.lora is not there; a frozen backbone is"
    if not config.data.scale:
        return "data.scale: false would leave the clipping of gradients without a scale"
    return None


def check_private_model(model: nn.Module, config: Config, shape: tuple[int, ...]) -> None:
    """Raise InputError if a model, for inputs of this shape, cannot be trained privately.

    The model must be on the device that will train it, where other kernels may fail.
    """
    assert config.privacy
    if any(_mixes_examples(module) for module in model.modules()):
        raise InputError(
            "BatchNorm mixes examples and keeps their statistics, which privacy forbids. Use "
            "GroupNorm, freeze those layers, or take the network as a model.backbone."
        )
    if config.privacy.unit != "example":
        return
    try:
        per_example = PerExample(model, lambda outputs: outputs.sum(1), plain=False)
        per_example(torch.zeros(2, *shape, device=next(model.parameters()).device))
    except Exception as error:
        raise InputError(
            f"privacy needs each example's own gradient, and torch.func cannot give that "
            f"({brief(error)}). Use another model."
        ) from None


def _mixes_examples(module: nn.Module) -> bool:
    """Return whether a layer normalises by, or keeps, the statistics of several examples."""
    if not isinstance(module, _NormBase):
        return False
    if module.track_running_stats:
        return module.training
    # InstanceNorm without running statistics sees one example at a time, and keeps nothing.
    return isinstance(module, _BatchNorm)


def budget_uses(config: Config, task: Task, clients: int) -> Uses:
    """Return what the config's methods will release beside gradients, for so many clients."""
    needs = needs_of(config)
    compares = any(need.compares_clients for need in needs.values())
    compares_labels = compares and config.plan.divergence == "label-js"
    compares_features = compares and not compares_labels
    if compares_features and clients > MAX_PLANNED_CLIENTS:
        raise InputError(
            f"Under privacy, plan.divergence: {config.plan.divergence} takes at most "
            f"{MAX_PLANNED_CLIENTS:,} clients, and there are {clients:,}. Use label-js, or auto."
        )
    # These methods adapt to each client: by its label prior if the task has one, or its intercept.
    adapting = [name for name, need in needs.items() if need.summaries]
    adapts_by_prior = bool(adapting) and task.defaults.private_label_prior
    return Uses(
        counts=compares_labels or config.train.label_prior or adapts_by_prior,
        divergence=compares_features,
        conflicts=bool(adapting) and clients <= MAX_PLANNED_CLIENTS,
        intercepts=[] if adapts_by_prior else adapting,
    )
