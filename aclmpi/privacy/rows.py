"""One side of a rank's private rows, as the vault keeps them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Block(NamedTuple):
    """Some rows: their inputs, uncoded targets, clients, and shares in their protected units."""

    x: Tensor
    y: Tensor
    clients: Tensor
    shares: Tensor


class GuardedRows:
    """A rank's rows, client after client. The shares of one protected unit sum to 1 at most."""

    def __init__(
        self,
        *,
        x: np.ndarray,
        y: np.ndarray,
        shares: np.ndarray,
        sizes: np.ndarray,
        device: torch.device,
    ) -> None:
        """`sizes` has an entry for every client, which is 0 for those of other ranks."""
        self.sizes = sizes
        self.device = device
        self.example_size = math.prod(x.shape[1:])
        clients = np.repeat(np.arange(len(sizes)), sizes)
        self._all = Block(*(torch.from_numpy(part).to(device) for part in (x, y, clients, shares)))
        self._starts = np.cumsum(sizes) - sizes

    def blocks(self, clients: np.ndarray, length: int, *, apart: bool = False) -> Iterator[Block]:
        """Yield the rows of these clients, at most `length` at a time.

        If `apart`, no block has rows of two clients.
        """
        if apart:
            for client in clients:
                yield from self.blocks(np.array([client]), length)
            return
        sizes = self.sizes[clients]
        starts_in_selection = np.cumsum(sizes) - sizes
        shifts = np.repeat(self._starts[clients] - starts_in_selection, sizes)
        rows = torch.from_numpy(np.arange(sizes.sum()) + shifts).to(self.device)
        for start in range(0, len(rows), length):
            chosen = rows[start : start + length]
            yield Block(*(part.index_select(0, chosen) for part in self._all))
