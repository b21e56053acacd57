"""A group's network, with an intercept for each of its clients."""

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.models.personal import Personal
from aclmpi.models.scopes import CLIENT_ROWS

# The name of the intercepts in a `state_dict`.
OWN = f"{CLIENT_ROWS}intercepts"


class WithIntercepts(Personal):
    """Adds the intercepts of each example's client to a network's outputs."""

    own_intercepts: Tensor

    def __init__(
        self, network: nn.Module, intercepts: Tensor, rows: np.ndarray | None = None
    ) -> None:
        """`rows` has each client's row of `intercepts`, if that is not the client's number."""
        if rows is None:
            rows = np.arange(len(intercepts))
        super().__init__(groups=rows)
        self.network = network
        self.register_buffer(OWN, intercepts)
        self.to(intercepts.device)

    @classmethod
    def among(cls, network: nn.Module, intercepts: Tensor, members: np.ndarray) -> "WithIntercepts":
        """Return a model that holds the `intercepts` of only the `members`, a mask over clients.

        It is still called with the clients' numbers among all clients.
        """
        rows = np.cumsum(members) - 1
        return cls(network, intercepts[torch.from_numpy(members)], rows)

    def forward(self, x: Tensor, clients: Tensor, draws: Tensor | None = None) -> Tensor:
        rows = self.groups[clients]
        return self.network(x) + self.own_intercepts[rows]
