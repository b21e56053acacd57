"""A group's network, with an intercept for each of its clients."""

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.models.table import Personal

OWN = "own_intercepts"


class WithIntercepts(Personal):
    own_intercepts: Tensor

    def __init__(
        self, network: nn.Module, intercepts: Tensor, rows: np.ndarray | None = None
    ) -> None:
        """`rows` has each client's row of `intercepts`, if that is not its number."""
        super().__init__(np.arange(len(intercepts)) if rows is None else rows)
        self.network = network
        self.register_buffer(OWN, intercepts)
        self.to(intercepts.device)

    @classmethod
    def among(cls, network: nn.Module, intercepts: Tensor, members: np.ndarray) -> "WithIntercepts":
        """Called with the numbers of all clients, though it holds only the `members`."""
        return cls(network, intercepts[torch.from_numpy(members)], np.cumsum(members) - 1)

    def forward(self, x: Tensor, clients: Tensor, draws: Tensor | None = None) -> Tensor:
        return self.network(x) + self.own_intercepts[self.groups[clients]]
