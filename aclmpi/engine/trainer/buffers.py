"""BatchNorm in a user's model: its running statistics, and its dislike of a batch of one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from aclmpi.distributed.reducer import Reducer


def saved_buffers(model: nn.Module) -> list[Tensor]:
    saved = model.state_dict().keys()
    return [value for name, value in model.named_buffers() if name in saved]


@contextmanager
def tolerating(model: nn.Module, examples: int) -> Iterator[None]:
    """A single example is normalised by the running statistics, and leaves them alone."""
    layers = []
    if examples == 1:
        layers = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.training]
    for layer in layers:
        layer.eval()
    yield
    for layer in layers:
        layer.train()


class SharedBuffers:
    """Keeps the buffers of models that several ranks train the same on all of them."""

    def __init__(self, models: Sequence[nn.Module], reducer: Reducer) -> None:
        self.reducer = reducer
        self.buffers = [own for model in models if (own := saved_buffers(model))]
        self.weights = np.zeros(len(self.buffers))
        self.agreed = self._flat() if self.buffers else None

    def note(self, counts: Sequence[int], shares: np.ndarray) -> None:
        """Count a step: a rank's say follows the part of the batch that moved its statistics."""
        models = len(self.weights)
        if models:
            self.weights += np.where(np.array(counts[:models]) > 1, shares[:models], 0)

    def combine(self) -> None:
        """Collective: apply the ranks' mean change. For a counter that is the number of steps."""
        if self.agreed is None:
            return
        now = self._flat()
        weights = torch.from_numpy(self.weights[:, None]).to(now.device, non_blocking=True)
        change = torch.where(now == self.agreed, 0, now - self.agreed)
        message = torch.cat([change * weights, weights], 1)
        self.reducer.sum(message)
        self.agreed += message[:, :-1] / message[:, -1:].clamp(min=1e-300)
        for own, row in zip(self.buffers, self.agreed, strict=True):
            for buffer, values in zip(own, row.split([b.numel() for b in own]), strict=True):
                buffer.copy_(
                    (values if buffer.is_floating_point() else values.round()).view_as(buffer)
                )
        self.agreed, self.weights = self._flat(), np.zeros_like(self.weights)

    def _flat(self) -> Tensor:
        return torch.stack([torch.cat([b.flatten().double() for b in own]) for own in self.buffers])
