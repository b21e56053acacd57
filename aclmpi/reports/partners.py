"""Who draws on whose data in a run, as a graph and as heat maps."""

from typing import Any

import numpy as np

from aclmpi.methods.registry import method_of
from aclmpi.reports import figures
from aclmpi.storage.stored import StoredRun

MAX_DRAWN = 300
MAX_NODES = 48


def partners(run: StoredRun, method: str, groups: np.ndarray) -> dict[str, Any]:
    """The graph and the heat maps, of at most MAX_DRAWN clients spread evenly over the groups."""
    stored = run.arrays("plan.npz", "rows").get("", np.arange(len(groups)))
    rows = _spread(np.argsort(groups[stored], kind="stable"), MAX_DRAWN)
    drawn = stored[rows]
    # A method that finds a divergence and weights of its own stores them under its name.
    names, own = [run.clients[i] for i in drawn], run.arrays("plan.npz", f"{method}/divergence")
    prefix = f"{method}/" if own else ""
    page = {
        "drawn": len(drawn),
        "of": len(groups),
        "divergence": None,
        "name": run.plans[method].get("divergence"),
    }
    if page["name"]:
        matrix = (own or run.arrays("plan.npz", "divergence"))[""][np.ix_(rows, drawn)]
        page["divergence"] = figures.heat_map(matrix, groups[drawn], names, "Oranges")
    page["optimal"] = bool(run.plans[method].get("capacity"))
    if page["optimal"]:
        weights = run.arrays("plan.npz", f"{prefix}weights")[""][rows]
    elif method_of(method).groups_from_training:
        together = (groups[drawn, None] == groups) * run.label_counts.sum(1)
        weights = together / together.sum(1, keepdims=True)
    else:
        models = np.array(run.methods[method]["groups"])
        weights = run.model_weights(method, len(groups))[models[drawn]].toarray()
    page["similarity"] = figures.heat_map(weights @ weights.T, groups[drawn], names, "Blues")
    nodes = _spread(np.arange(len(drawn)), MAX_NODES)
    ring, sizes = drawn[nodes], run.label_counts.sum(1)
    links = weights[np.ix_(nodes, ring)]
    page["graph"] = figures.graph(links, groups[ring], [names[i] for i in nodes], sizes[ring])
    return page | {"nodes": len(nodes)}


def _spread(items: np.ndarray, most: int) -> np.ndarray:
    return items[np.linspace(0, len(items) - 1, min(len(items), most)).round().astype(int)]
