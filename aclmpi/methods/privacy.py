"""What privacy rules out, and what the methods that remain ask of its budget."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from aclmpi.config import Config
from aclmpi.errors import InputError, listing
from aclmpi.methods.registry import METHODS, method_of
from aclmpi.plugins import brief
from aclmpi.privacy.budget import Uses
from aclmpi.privacy.clipping import PerExample
from aclmpi.tasks.task import Task

MAX_PLANNED = 1000


def check_private(config: Config) -> None:
    """Before any data is read."""
    if not (privacy := config.privacy):
        return
    if others := [name for name in config.methods if method_of(name).private != privacy.unit]:
        fitting = (name for name, method in METHODS.items() if method.private == privacy.unit)
        raise InputError(
            f"{listing(others)} cannot be made private with unit '{privacy.unit}'. "
            f"Use: {listing(fitting, 20)}."
        )
    plan, train, reads = config.plan, config.train, "would send or store what no noise protects"
    moves = "placement" in train.model_fields_set and train.placement != "fixed"
    by_example, own = privacy.unit == "example", plan.divergence
    refused = {
        f"plan.divergence: {own} {reads}": own == "gradient" or ":" in own,
        f"plan.capacity: auto {reads}": plan.capacity == "auto",
        f"plan.features: {plan.features} {reads}": plan.features != "random",
        f"plan.pooling: partial {reads}": plan.pooling == "partial",
        f"train.patience {reads}": train.patience,
        "train.placement: auto would let other ranks read a client": moves,
        "data.evaluate: validation would expose training examples": config.data.evaluate != "test",
        "fed.alignment.path is for FedHeNN, which cannot be private": config.fed.alignment.path,
        "train.label_prior would store each client's labels": train.label_prior and not by_example,
        "train.augment is not there for private examples": train.augment and by_example,
        "'models' cannot mix architectures": config.models,
    }
    for problem, found in refused.items():
        if found:
            raise InputError(f"Under privacy, {problem}. Remove that setting.")


def check_private_model(model: nn.Module, config: Config, shape: tuple[int, ...]) -> None:
    assert config.privacy
    norms = [m for m in model.modules() if isinstance(m, _NormBase)]
    # InstanceNorm without running statistics sees one example at a time, and keeps nothing.
    if any(m.training if m.track_running_stats else isinstance(m, _BatchNorm) for m in norms):
        raise InputError(
            "BatchNorm mixes examples and keeps their statistics, which privacy forbids. Use "
            "GroupNorm, freeze those layers, or take the network as a model.backbone."
        )
    if config.privacy.unit == "example":
        try:
            PerExample(model, lambda outputs: outputs.sum(1), False)(torch.zeros(2, *shape))
        except Exception as error:
            raise InputError(
                f"privacy needs each example's own gradient, and torch.func cannot give that "
                f"({brief(error)}). Use another model."
            ) from None


def budget_uses(config: Config, task: Task, clients: int) -> Uses:
    methods = {name: method_of(name) for name in config.methods}
    needs = [method.needs(config) for method in methods.values()]
    compares = any(need.weights or need.divergence for need in needs)
    by_labels, own_prior = config.plan.divergence == "label-js", task.defaults.private_label_prior
    if compares and not by_labels and clients > MAX_PLANNED:
        raise InputError(
            f"Under privacy, plan.divergence: {config.plan.divergence} takes at most "
            f"{MAX_PLANNED:,} clients, and there are {clients:,}. Use label-js, or auto."
        )
    adapting = [name for name, need in zip(methods, needs, strict=True) if need.summaries]
    return Uses(
        counts=(compares and by_labels) or config.train.label_prior or bool(own_prior and adapting),
        divergence=compares and not by_labels,
        conflicts=bool(adapting) and clients <= MAX_PLANNED,
        intercepts=[] if own_prior else adapting,
    )
