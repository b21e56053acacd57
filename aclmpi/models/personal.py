"""The base of models that have some weights for each client."""

import numpy as np
import torch
from torch import Tensor, nn


class Personal(nn.Module):
    """A model that is told whose each example is. It is called as `model(x, clients, draws)`.

    `draws` has each example's random numbers in training, and is None otherwise. A tensor's name
    says whether it has a row for each client or each group; see `aclmpi.models.scopes`.
    """

    groups: Tensor

    def __init__(self, groups: np.ndarray) -> None:
        """`groups` has the number of each client's group."""
        super().__init__()
        self.register_buffer("groups", torch.as_tensor(groups), persistent=False)
        self.client_count = len(groups)
        self.group_count = int(groups.max()) + 1
