"""How a team divides the update of its flat buffers, which are (models, parameters)."""

import torch
from torch import Tensor

from aclmpi.distributed.reducer import Reducer

# Below this, a second collective costs more than repeating the update.
MIN_SHARDED = 2**17


class Replicated:
    """Every rank updates everything, after one Allreduce."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer = reducer

    def parts(self, flat: Tensor) -> list[Tensor]:
        """Views of what this rank updates. A buffer with one column has a value for each model."""
        return [flat]

    def sum(self, flat: Tensor) -> None:
        """Collective: make this rank's parts the sum over the team."""
        self.reducer.sum(flat)

    def share(self, flat: Tensor) -> None:
        """Collective: fill in the parts that the other ranks updated."""


class Sharded(Replicated):
    """Each rank updates a slice: reduce-scatter, update, allgather. For buffers on the host."""

    def __init__(self, reducer: Reducer, width: int) -> None:
        super().__init__(reducer)
        self._pieces = -(-4 * width // reducer.world.chunk_bytes)  # each short enough to send
        self._scratch = torch.empty(width // self._pieces // reducer.world.size + 2)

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
        """For each piece of each model, every rank's slice."""
        pieces = (piece for row in flat for piece in row.tensor_split(self._pieces))
        return [piece.tensor_split(self.reducer.world.size) for piece in pieces]
