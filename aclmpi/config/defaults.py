"""The keys that a config leaves open, filled in to suit the data."""

from typing import Any, TypeVar

import numpy as np

from aclmpi.config import Config
from aclmpi.config.values import Section
from aclmpi.errors import InputError

# The limits of partial pooling, whose every step updates the weights of all clients.
MAX_CLIENTS, MAX_CLASSES, MAX_INPUTS = 1000, 100, 2000

# The clients in a private round. More of them share the same noise, and take longer.
PRIVATE_COHORT = 500

S = TypeVar("S", bound=Section)


def with_defaults(
    config: Config, shape: tuple[int, ...], label_counts: np.ndarray, task: str
) -> Config:
    """What the user set stays as it is."""
    name, classes = config.model.name, task == "classification"
    if name == "auto":
        name = "mlp" if len(shape) == 1 or min(shape[1:]) < 20 else "small-cnn"
    _check_label_prior(config, task)
    # Naming a network or a setting of SGD asks for that network, trained by SGD.
    untuned = not (
        {"model", "models"} & config.model_fields_set
        or {"lr", "momentum", "optimizer"} & config.train.model_fields_set
    )
    if config.train.loss and config.plan.pooling == "partial":
        raise InputError("plan.pooling: partial needs the task's own loss. Remove train.loss.")
    plan = {} if classes else {"divergence": "gradient"}
    partial = _pools_in_part(config, shape, label_counts, untuned, classes)
    train = _training(config, name, int(label_counts.sum()), untuned, classes)
    model = config.model.model_copy(update={} if config.models else {"name": name})
    if config.model.backbone and config.model.name == "auto" and not config.models:
        model = _filled(model, {"hidden": []})
        if not {"lr", "momentum", "optimizer"} & config.train.model_fields_set:
            train |= _on_features(shape[0], int(label_counts.sum()), classes)
    return config.model_copy(
        update={
            "model": model,
            "plan": _filled(config.plan, plan).model_copy(
                update={"pooling": "partial" if partial else "groups"}
            ),
            "train": _filled(config.train, train),
        }
    )


def with_private_defaults(config: Config, steps: int, clients: int, task: str) -> Config:
    """Under privacy. Noise grows with the weights, so the model is linear unless one is named."""
    model, linear = config.model, config.model.name == "auto"
    if linear:
        model = _filled(model.model_copy(update={"name": "mlp"}), {"hidden": []})
    _check_label_prior(config, task)
    train = {"steps": steps, "lr": 1e-4 if model.pretrained else 0.01, "checkpoint_seconds": 0.0}
    plan = {"pooling": "groups"} | (
        {} if task == "classification" else {"divergence": "conditional"}
    )
    fed = {"rounds": 40, "share": min(1.0, PRIVATE_COHORT / clients), "epochs": 1}
    return config.model_copy(
        update={
            "model": model,
            "plan": _filled(config.plan, plan),
            "train": _filled(config.train, train | {"placement": "fixed"}),
            "fed": _filled(config.fed, fed),
        }
    )


def _check_label_prior(config: Config, task: str) -> None:
    if config.train.label_prior and task != "classification":
        raise InputError(f"train.label_prior is for classes, and the task is {task}. Remove it.")


def _filled(section: S, values: dict[str, Any]) -> S:
    open_keys = {key: v for key, v in values.items() if key not in section.model_fields_set}
    return section.model_copy(update=open_keys)


def _training(
    config: Config, name: str, examples: int, untuned: bool, classes: bool
) -> dict[str, Any]:
    train: dict[str, Any] = {}
    names = [kind.name for kind in config.models] or [name]
    if any(each != "mlp" for each in names):
        train["lr"] = 0.005 if config.model.pretrained else 0.2 if name == "lstm" else 0.02
    if not classes:  # these losses have unbounded gradients
        train |= {"optimizer": "adamw"} if untuned else {}
        train["lr"] = 0.002 if untuned else train.get("lr", 0.05) / 5
    if config.data.source == "table":
        batch = int(np.clip(2 ** np.ceil(np.log2(examples / 500)), 32, 512))
        steps = int(np.clip(8 * examples // batch, 200, 3000))
        train |= {"batch": batch, "steps": steps, "weight_decay": "auto", "evaluations": 10}
        train |= {"lr": 0.005} if untuned and not classes else {}
    elif config.data.source == "images":
        steps = int(np.clip(10 * examples // 32, 500, 3000))
        train |= {"steps": steps, "weight_decay": 5e-4, "evaluations": 5}
    if config.train.optimizer == "adamw":
        train |= {"lr": 1e-4 if config.model.pretrained else 2e-3, "weight_decay": 0.05}
    return train


def _on_features(width: int, examples: int, classes: bool) -> dict[str, Any]:
    """For a linear model on a backbone's features, which are many and correlated."""
    steps = int(np.clip(20 * examples // 128, 300, 3000))
    train = {"optimizer": "sgd", "batch": 128, "steps": steps, "evaluations": 5}
    return train | {"lr": (10 if classes else 0.5) / width, "weight_decay": "auto"}


def _pools_in_part(
    config: Config, shape: tuple[int, ...], label_counts: np.ndarray, untuned: bool, classes: bool
) -> bool:
    clients, strata = label_counts.shape
    vectors = len(shape) == 1 and not (config.data.text or config.data.source == "sent140")
    fits = vectors and clients <= MAX_CLIENTS and strata <= MAX_CLASSES and shape[0] <= MAX_INPUTS
    if config.plan.pooling == "partial" and not fits:
        raise InputError(
            f"plan.pooling: partial takes up to {MAX_INPUTS:,} inputs without text or images, "
            f"{MAX_CLIENTS:,} clients and {MAX_CLASSES} classes. Use groups."
        )
    if config.plan.pooling != "auto":
        return config.plan.pooling == "partial"
    wanted = untuned and config.plan.features == "random" and not config.train.loss
    return fits and wanted and (config.data.source == "table" or not classes)
