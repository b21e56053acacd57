"""`data.split`: the label distribution of each simulated client."""

from dataclasses import dataclass

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.errors import InputError


@dataclass(frozen=True)
class LabelMixes:
    """The clients' label distributions, and the groups that were planted in them."""

    shares: np.ndarray  # (clients, classes); each row sums to 1
    groups: np.ndarray | None = None  # each client's group, for the `planted` split alone


def draw_label_mixes(
    config: DataConfig, overall: np.ndarray, rng: np.random.Generator
) -> LabelMixes:
    """Return each client's label distribution. `overall` is that of the whole training set."""
    split = config.split
    classes = len(overall)
    if split.kind == "iid":
        return LabelMixes(np.tile(overall, (config.clients, 1)))
    if split.kind == "dirichlet":
        return LabelMixes(rng.dirichlet([split.alpha] * classes, config.clients))
    if split.kind == "classes":
        return LabelMixes(_few_classes_each(config, classes, rng))
    return _planted_mixes(config, classes)


def consecutive_groups(members: int, groups: int) -> np.ndarray:
    """Return each member's group, in consecutive runs with the longer last: 10 in 3 is 3, 3, 4."""
    if groups > members:
        raise InputError(
            f"{groups} groups cannot be planted in {members} clients. "
            "Ask for fewer groups or more data.clients."
        )
    boundaries = np.arange(groups + 1) * members // groups
    return np.repeat(np.arange(groups), np.diff(boundaries))


def _few_classes_each(config: DataConfig, classes: int, rng: np.random.Generator) -> np.ndarray:
    """Return mixes with equal shares of `split.classes` classes, which are used equally often."""
    per_client = config.split.classes
    if per_client > classes:
        raise InputError(
            f"data.split.classes is {per_client}, and {config.source} has {classes}. Ask for fewer."
        )
    mixes = np.zeros((config.clients, classes))
    uses = np.zeros(classes)
    for mix in mixes:
        least_used_first = np.argsort(uses + rng.random(classes))  # the noise only breaks ties
        chosen = least_used_first[:per_client]
        mix[chosen] = 1 / per_client
        uses[chosen] += 1
    return mixes


def _planted_mixes(config: DataConfig, classes: int) -> LabelMixes:
    """Return mixes in which a group's own classes take `split.dominance`, and the rest share."""
    dominance = config.split.dominance
    weights = _planted_class_weights(config, classes)
    is_other = weights == 0
    other_shares = is_other / np.maximum(is_other.sum(1, keepdims=True), 1)
    mixes = dominance * weights / weights.sum(1, keepdims=True) + (1 - dominance) * other_shares
    # A group that owns every class has no others to take the remainder.
    mixes = mixes / mixes.sum(1, keepdims=True)

    groups = consecutive_groups(config.clients, len(weights))
    return LabelMixes(mixes[groups], groups)


def _planted_class_weights(config: DataConfig, classes: int) -> np.ndarray:
    """Return the weight of each class in each planted group, of shape (groups, classes)."""
    groups = config.split.groups
    if isinstance(groups, int):
        if groups > classes:
            raise InputError(
                f"{classes} classes cannot dominate {groups} groups. Lower data.split.groups."
            )
        group_of_class = consecutive_groups(classes, groups)
        return np.eye(groups)[group_of_class].T

    weights = np.zeros((len(groups), classes))
    for row, own_classes in zip(weights, groups, strict=True):
        if max(own_classes) >= classes:
            raise InputError(
                f"data.split.groups names class {max(own_classes)}, and {config.source} has the "
                f"classes 0 to {classes - 1}. Use those."
            )
        if isinstance(own_classes, dict):
            row[list(own_classes)] = list(own_classes.values())
        else:
            row[own_classes] = 1
    return weights
