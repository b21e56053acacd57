"""What a method decides: each client's model, and each model's weights over the clients."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from aclmpi.errors import listing
from aclmpi.planning.grouping.modularity import numbered
from aclmpi.planning.grouping.partition import Grouping, mean_weights
from aclmpi.storage.folder import RunFolder

MAX_WHOLE, KEPT_ROWS = 1000, 300


@dataclass(frozen=True)
class Plan:
    groups: np.ndarray
    weights: csr_array  # (models, clients); rows sum to 1
    label_prior: bool | None = None  # None follows train.label_prior
    warm: bool = False  # whether its models start from the centralized one
    brief: bool = False  # whether they train for train.finetune_steps only
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    bins: np.ndarray | None = None  # of the inputs, if its groups and clients pool in part


def by_size(groups: np.ndarray, sizes: np.ndarray) -> csr_array:
    """Each group pools its members' examples, and no others."""
    shares = sizes / np.bincount(groups, sizes)[groups]
    return csr_array((shares, (groups, np.arange(len(groups)))))


def by_architecture(plan: Plan, of_client: np.ndarray) -> Plan:
    """A model for each architecture in a group, and each with the whole group's weights."""
    models = numbered(plan.groups * (of_client.max() + 1) + of_client)
    if models.max() == plan.groups.max():
        return plan
    weights = plan.weights[plan.groups[np.unique(models, return_index=True)[1]]]
    details = plan.details | {"partners": plan.groups.tolist()}
    return replace(plan, groups=models, weights=weights, details=details)


def from_grouping(
    grouping: Grouping, weights: np.ndarray, names: list[str], details: dict[str, Any]
) -> Plan:
    """The paper's last step: a group trains on the mean α* of its good members."""
    groups, notes = grouping.groups, list(grouping.notes)
    mixes = mean_weights(weights, groups, grouping.bad)
    bad = [names[i] for i in np.flatnonzero(grouping.bad)]
    unheard = [names[i] for i in np.flatnonzero(mixes[groups, np.arange(len(groups))] == 0)]
    if bad:
        notes.append(f"Bad clients, which fit their group poorly: {listing(bad)}.")
    if unheard:
        notes.append(
            f"These get a model that their own data did not shape: {listing(unheard)}. "
            "A larger plan.capacity, or more groups, would include them."
        )
    found = {"bad_clients": bad, "without_own_data": unheard}
    return Plan(groups, csr_array(mixes), details=details | grouping.details | found, notes=notes)


def save_plans(folder: RunFolder, plans: dict[str, Plan], arrays: dict[str, np.ndarray]) -> None:
    arrays, records = _sampled(arrays, len(next(iter(plans.values())).groups)), {}
    for method, plan in plans.items():
        for part in ("data", "indices", "indptr"):
            arrays[f"{method}/model_weights/{part}"] = getattr(plan.weights, part)
        if plan.bins is not None:
            arrays[f"{method}/bins"] = plan.bins
        records[method] = {
            "groups": plan.groups.tolist(),
            "label_prior": plan.label_prior,
            "warm": plan.warm,
            "brief": plan.brief,
            "notes": plan.notes,
            **plan.details,
        }
    folder.write_arrays("plan.npz", arrays)
    folder.write("plan.json", {"methods": records})


def _sampled(arrays: dict[str, np.ndarray], clients: int) -> dict[str, np.ndarray]:
    """Matrices of clients by clients are only looked at, so a large one keeps some of its rows."""
    if clients <= MAX_WHOLE:
        return dict(arrays)
    rows = np.linspace(0, clients - 1, KEPT_ROWS).round().astype(np.int64)
    square = [name for name in arrays if name.rpartition("/")[2] in ("divergence", "weights")]
    square = [name for name in square if not name.startswith("warm-up/")]
    return arrays | {name: arrays[name][rows] for name in square} | {"rows": rows}


def load_plans(folder: RunFolder) -> dict[str, Plan]:
    plans = {}
    for method, record in folder.read("plan.json")["methods"].items():
        groups = np.array(record.pop("groups"))
        weights = folder.model_weights(method, len(groups))
        fields = {key: record.pop(key) for key in ("label_prior", "warm", "brief", "notes")}
        bins = folder.arrays("plan.npz", f"{method}/bins").get("")
        plans[method] = Plan(groups, weights, details=record, bins=bins, **fields)
    return plans
