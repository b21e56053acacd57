"""How a team divides the update of its flat buffers, which are (models, parameters)."""

import numpy as np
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

    def summed(self, flat: Tensor) -> list[Tensor]:
        """Collective: this rank's parts of the sum over the team."""
        self.reducer.sum(flat)
        return [flat]

    def share(self, flat: Tensor) -> None:
        """Collective: fill in the parts that the other ranks updated."""


class Sharded(Replicated):
    """Each rank updates a slice: reduce-scatter, update, allgather. For buffers on the host."""

    def __init__(self, reducer: Reducer, models: int, width: int) -> None:
        super().__init__(reducer)
        world, longest = reducer.world, max(reducer.world.size, reducer.world.chunk_bytes // 4)
        self._chunks = []
        for first in range(0, width, longest):
            last = min(first + longest, width)
            edges = first + np.arange(world.size + 1) * (last - first) // world.size
            own = slice(*edges[world.rank : world.rank + 2].tolist())
            self._chunks += [(k, slice(first, last), own, np.diff(edges)) for k in range(models)]
        self._sums = [torch.empty(1, own.stop - own.start) for _, _, own, _ in self._chunks]

    def parts(self, flat: Tensor) -> list[Tensor]:
        return [
            flat[k : k + 1, own if flat.shape[1] > 1 else slice(None)]
            for k, _, own, _ in self._chunks
        ]

    def summed(self, flat: Tensor) -> list[Tensor]:
        for (k, span, _, counts), target in zip(self._chunks, self._sums, strict=True):
            self.reducer.scatter_sum(flat[k, span], target, counts)
        return self._sums

    def share(self, flat: Tensor) -> None:
        for k, span, _, counts in self._chunks:
            self.reducer.gather_slices(flat[k, span], counts)
