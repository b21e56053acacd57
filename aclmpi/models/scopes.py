"""Whose a model's tensors are: the group's, one client's, or nobody's because they are frozen."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from aclmpi.models.state import trainable


class Scopes:
    """`own` has the places, among the trainable parameters, of those that each client keeps."""

    def __init__(self, template: nn.Module, own: Sequence[int] = ()) -> None:
        self.trained = trainable(template)
        self.frozen = [p for p in template.parameters() if not p.requires_grad]
        self.own = list(own)
        self.shared = [place for place in range(len(self.trained)) if place not in own]

    def columns(self, places: Sequence[int]) -> np.ndarray:
        """Where in a flat buffer the parameters at `places` are."""
        sizes = [parameter.numel() for parameter in self.trained.values()]
        return np.flatnonzero(np.repeat(np.isin(np.arange(len(sizes)), places), sizes))
