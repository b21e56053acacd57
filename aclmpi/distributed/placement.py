"""Which rank hosts which client."""

import heapq
from collections.abc import Sequence

import numpy as np


def place(
    sizes: Sequence[int] | np.ndarray, ranks: int, allowed: Sequence[Sequence[int]] | None = None
) -> np.ndarray:
    """Each client's rank: largest first, on the lightest of the ranks that can see its files."""
    owners = np.zeros(len(sizes), np.int64)
    order = np.argsort(-np.asarray(sizes), kind="stable")
    if allowed is None:
        lightest = [(0.0, rank) for rank in range(ranks)]
        for client in order:
            load, owners[client] = lightest[0]
            heapq.heapreplace(lightest, (load + float(sizes[client]), int(owners[client])))
        return owners
    loads = [0] * ranks
    for client in order:
        owners[client] = min(allowed[client], key=loads.__getitem__)
        loads[owners[client]] += int(sizes[client])
    return owners


def balance(work: np.ndarray, homes: np.ndarray, ranks: int) -> np.ndarray:
    """A rank for each piece of `work`, so that all end together. Few pieces leave their home."""
    places, loads = homes.copy(), np.bincount(homes, work, ranks)
    while True:
        heavy, light = loads.argmax(), loads.argmin()
        gap = loads[heavy] - loads[light]
        fitting = np.flatnonzero((places == heavy) & (work > 0) & (work < gap * (1 - 1e-9)))
        if not len(fitting):
            break
        piece = fitting[np.abs(work[fitting] - gap / 2).argmin()]
        places[piece] = light
        loads[[heavy, light]] += [-work[piece], work[piece]]
    afresh = place(work, ranks)
    return places if loads.max() <= 1.02 * np.bincount(afresh, work).max() else afresh
