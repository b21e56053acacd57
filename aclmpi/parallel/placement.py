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
        lightest = [(0, rank) for rank in range(ranks)]
        for client in order:
            load, owners[client] = lightest[0]
            heapq.heapreplace(lightest, (load + int(sizes[client]), int(owners[client])))
        return owners
    loads = [0] * ranks
    for client in order:
        owners[client] = min(allowed[client], key=loads.__getitem__)
        loads[owners[client]] += int(sizes[client])
    return owners
