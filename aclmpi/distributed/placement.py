"""Which rank hosts which client."""

import heapq
from collections.abc import Sequence

import numpy as np

# Work stays near its home unless a placement from scratch would end this much sooner.
TOLERATED_IMBALANCE = 1.02


def place(
    sizes: Sequence[int] | np.ndarray, ranks: int, allowed: Sequence[Sequence[int]] | None = None
) -> np.ndarray:
    """Return each client's rank. The largest client goes first, each to the lightest rank.

    `allowed` has, for each client, the ranks that can see its files. By default all can.
    """
    owners = np.zeros(len(sizes), np.int64)
    largest_first = np.argsort(-np.asarray(sizes), kind="stable")
    if allowed is None:
        by_load = [(0.0, rank) for rank in range(ranks)]
        for client in largest_first:
            load, lightest = by_load[0]
            owners[client] = lightest
            heapq.heapreplace(by_load, (load + float(sizes[client]), lightest))
        return owners

    loads = [0] * ranks
    for client in largest_first:
        lightest = min(allowed[client], key=lambda rank: loads[rank])
        owners[client] = lightest
        loads[lightest] += int(sizes[client])
    return owners


def balance(work: np.ndarray, homes: np.ndarray, ranks: int) -> np.ndarray:
    """Return a rank for each piece of `work`, so that all end together. Few leave their home."""
    places = homes.copy()
    loads = np.bincount(homes, work, ranks)
    while True:
        heaviest = loads.argmax()
        lightest = loads.argmin()
        gap = loads[heaviest] - loads[lightest]
        narrows_gap = (work > 0) & (work < gap * (1 - 1e-9))
        candidates = np.flatnonzero((places == heaviest) & narrows_gap)
        if not len(candidates):
            break
        piece = candidates[np.abs(work[candidates] - gap / 2).argmin()]
        places[piece] = lightest
        loads[heaviest] -= work[piece]
        loads[lightest] += work[piece]

    from_scratch = place(work, ranks)
    if loads.max() <= TOLERATED_IMBALANCE * np.bincount(from_scratch, work).max():
        return places
    return from_scratch
