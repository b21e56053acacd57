"""How a team divides the update of its flat buffers, which are (models, parameters)."""

import math

import torch
from torch import Tensor

from aclmpi.distributed.reducer import Reducer

# Below this, a second collective costs more than repeating the update.
MIN_SHARDED = 2**17
FLOAT_BYTES = 4


class Replicated:
    """Every rank updates everything, after one Allreduce."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer = reducer

    def parts(self, flat: Tensor) -> list[Tensor]:
        """Return views of what this rank updates.

        A buffer with a single column has one value for each model, which goes with every part.
        """
        return [flat]

    def sum(self, flat: Tensor) -> None:
        """Make this rank's parts the sum over the team. Every member must call it."""
        self.reducer.sum(flat)

    def share(self, flat: Tensor) -> None:
        """Fill in the parts that the other ranks updated. Every member must call it."""


class Sharded(Replicated):
    """Each rank updates a slice: reduce-scatter, update, allgather. For buffers on the host."""

    def __init__(self, reducer: Reducer, width: int) -> None:
        super().__init__(reducer)
        # A model is cut into pieces that are short enough to send, and each of those into slices.
        self._pieces = math.ceil(FLOAT_BYTES * width / reducer.world.chunk_bytes)
        longest_slice = width // self._pieces // reducer.world.size + 2
        self._scratch = torch.empty(longest_slice)

    def parts(self, flat: Tensor) -> list[Tensor]:
        if flat.shape[1] == 1:
            return [row[None] for row in flat for _ in range(self._pieces)]
        return [slices[self.reducer.world.rank][None] for slices in self._slices(flat)]

    def sum(self, flat: Tensor) -> None:
        for slices in self._slices(flat):
            self.reducer.scatter_sum(slices, self._scratch)

    def share(self, flat: Tensor) -> None:
        for slices in self._slices(flat):
            self.reducer.gather_slices(slices)

    def _slices(self, flat: Tensor) -> list[tuple[Tensor, ...]]:
        """Return, for each piece of each model, every rank's slice."""
        pieces = (piece for row in flat for piece in row.tensor_split(self._pieces))
        return [piece.tensor_split(self.reducer.world.size) for piece in pieces]
