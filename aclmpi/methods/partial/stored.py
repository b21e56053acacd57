"""One group's stored blend, and the model that it gives each kind of client."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from aclmpi.methods.partial import newcomers
from aclmpi.methods.partial.blend import Blend
from aclmpi.models.state import State
from aclmpi.models.table import narrowed
from aclmpi.tasks.task import Task


class StoredBlend:
    """Builds modules from the tensors of one group's file."""

    def __init__(self, state: State, *, input_count: int, output_count: int) -> None:
        self._state = state

    def for_all_clients(self) -> Blend:
        """Return the blend of the whole group, which is called with each row's place in it."""
        return Blend.of(self._state)

    def for_client(self, place: int) -> Blend:
        """Return the blend of the client at `place` in the group, whose place is then 0."""
        return Blend.of(narrowed(self._state, np.array([place]), 0))

    def for_unknown_client(self) -> Blend:
        """Return the blend of one client whose own weights are all 0: the shared model."""
        return newcomers.blank(self._state)

    def for_joined_client(self, own_weights: Mapping[str, Sequence[float]]) -> Blend:
        """Return the blend of a client that joined later, from what `Blend.own_weights` gave."""
        state = narrowed(self._state, np.array([0]), 0)
        for name, values in own_weights.items():
            state[name] = torch.tensor(values).view_as(state[name])
        return Blend.of(state)

    def fit_new_client(self, x: Tensor, targets: Tensor, task: Task) -> Blend:
        """Return the blend of a new client, with own weights that are fitted to its examples."""
        return newcomers.fitted(self._state, x, targets, task)
