"""The models of partial pooling. Most weights are shared, some are a group's, a few a client's.

A tensor whose name begins with `own` has a row for each client, and one that begins with `group`
a row for each group.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.models.personal import Personal
from aclmpi.models.state import State

WIDTH = 96
HIDDEN_DROPOUT = 0.1
# In deviations. A network's inputs level off towards this, so that an outlier cannot carry it away.
SOFT_LIMIT = 3.0
# A client's weights see few examples. This multiplies them, and so their learning rate.
OWN_GAIN = 3.0
# An example's random numbers choose its dropout masks from a table, so that they do not depend
# on the rank that has it.
DROPOUT_DRAWS, MASKS = 2, 4096
# The ensemble has this many members for each rate of dropout on the inputs.
FOLDS, INPUT_DROPOUTS = 4, (0.0, 0.35)


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


class TableNetwork(Personal):
    """Two hidden layers, over the inputs and the piecewise linear encoding of their `bins`.

    `bins` has a row of column, start and end for each. A client and its group scale both layers,
    and shift the first and the output. A group also adds to the output layer's weights.
    """

    columns: Tensor
    starts: Tensor
    slopes: Tensor
    input_masks: Tensor
    hidden_masks: Tensor

    def __init__(self, inputs: int, outputs: int, bins: np.ndarray, groups: np.ndarray) -> None:
        super().__init__(groups)
        columns, starts, ends = torch.as_tensor(bins, dtype=torch.float32).T
        fixed = {"columns": columns.long(), "starts": starts.clone(), "slopes": 1 / (ends - starts)}
        fixed |= {"input_masks": torch.ones(1, inputs), "hidden_masks": torch.ones(1, 2 * WIDTH)}
        for name, value in fixed.items():
            self.register_buffer(name, value, persistent=False)
        self.first, self.second = nn.Linear(inputs + len(bins), WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, outputs)
        self.own_hidden = _zeros(self.client_count, 3 * WIDTH)
        self.own_output = _zeros(self.client_count, outputs)
        self.group_hidden = _zeros(self.group_count, 3 * WIDTH)
        self.group_head = _zeros(self.group_count, WIDTH, outputs)

    @torch.no_grad()
    def begin(self, number: int, seed: int, offsets: np.ndarray) -> None:
        """Become that member of the ensemble, which at first answers `offsets`."""
        generator, device = torch.Generator().manual_seed(seed), self.starts.device
        for layer in (self.first, self.second, self.head):
            for values in layer.parameters():
                drawn = 2 * torch.rand(values.shape, generator=generator) - 1
                values.copy_(drawn / layer.in_features**0.5)
        self.head.bias.copy_(torch.from_numpy(offsets))

        def masks(width: int, rate: float) -> Tensor:
            return ((torch.rand(MASKS, width, generator=generator) >= rate) / (1 - rate)).to(device)

        self.input_masks = masks(self.input_masks.shape[1], INPUT_DROPOUTS[number // FOLDS])
        self.hidden_masks = masks(2 * WIDTH, HIDDEN_DROPOUT)

    def forward(self, x: Tensor, clients: Tensor, draws: Tensor | None = None) -> Tensor:
        spread = (x.index_select(1, self.columns) - self.starts).mul_(self.slopes).clamp_(0, 1)
        spread -= (-self.starts * self.slopes).clamp(0, 1)  # so that a dropped input is average
        x = x * (1 + (x / SOFT_LIMIT).square()).rsqrt()
        kept: tuple[Tensor | float, ...] = (1.0, 1.0)
        if draws is not None:
            chosen = (draws * MASKS).long().clamp_(max=MASKS - 1)
            mask = self.input_masks.index_select(0, chosen[:, 0])
            x, spread = x * mask, spread.mul_(mask.index_select(1, self.columns))
            kept = self.hidden_masks.index_select(0, chosen[:, 1]).chunk(2, 1)
        own, groups = self.own_hidden.index_select(0, clients), self.groups[clients]
        if self.group_count > 1 or not self.training:
            own = own + self.group_hidden.index_select(0, groups)
        scale, shift, second_scale = (OWN_GAIN * own).chunk(3, 1)
        hidden = self.first(torch.cat([x, spread], 1))
        hidden = nn.functional.silu(torch.addcmul(hidden + shift, hidden, scale)) * kept[0]
        hidden = self.second(hidden)
        hidden = nn.functional.silu(torch.addcmul(hidden, hidden, second_scale)) * kept[1]
        outputs = self.head(hidden) + OWN_GAIN * self.own_output.index_select(0, clients)
        if self.group_count > 1 or not self.training:
            outputs = outputs + (hidden @ self.group_head)[groups, torch.arange(x.shape[0])]
        return outputs


class Hierarchy(Personal):
    """A linear model: each group's, with what each client adds to its intercepts and slopes."""

    def __init__(self, inputs: int, outputs: int, groups: np.ndarray, own_slopes: bool) -> None:
        super().__init__(groups)
        self.group_slopes = _zeros(self.group_count, inputs, outputs)
        self.group_intercepts = _zeros(self.group_count, outputs)
        self.own_slopes = _zeros(self.client_count, inputs * own_slopes, outputs)
        self.own_intercepts = _zeros(self.client_count, outputs)
        # A client's slopes turn about this point.
        self.centre = nn.Parameter(torch.zeros(inputs), requires_grad=False)

    def forward(self, x: Tensor, clients: Tensor, draws: Tensor | None = None) -> Tensor:
        x, groups = x - self.centre, self.groups[clients]
        own = (x[:, None, : self.own_slopes.shape[1]] @ self.own_slopes[clients])[:, 0]
        shared = (x @ self.group_slopes)[groups, torch.arange(x.shape[0])]
        return shared + own + self.group_intercepts[groups] + self.own_intercepts[clients]


class Blend(Personal):
    """The weighted mean of the outputs of the networks and, last, the linear model."""

    shares: Tensor
    bins: Tensor
    ranges: Tensor
    firmness: Tensor  # the prior's precision for each of `own`, in units of the loss

    def __init__(
        self, inputs: int, outputs: int, bins: np.ndarray, groups: np.ndarray, own_slopes: bool
    ) -> None:
        super().__init__(groups)
        count = FOLDS * len(INPUT_DROPOUTS)
        networks = [TableNetwork(inputs, outputs, bins, groups) for _ in range(count)]
        self.parts = nn.ModuleList([*networks, Hierarchy(inputs, outputs, groups, own_slopes)])
        self.register_buffer("shares", torch.zeros(count + 1))
        self.register_buffer("bins", torch.as_tensor(bins, dtype=torch.float32))
        ranges = np.array([[-np.inf], [np.inf]], np.float32).repeat(inputs, 1)
        for column in np.unique(bins[:, 0]):
            ranges[:, int(column)] = bins[bins[:, 0] == column][[0, -1], [1, 2]]
        self.register_buffer("ranges", torch.from_numpy(ranges), persistent=False)
        self.register_buffer("firmness", torch.zeros(len(self.own())))

    @classmethod
    def of(cls, state: State) -> "Blend":
        """From one group's file."""
        linear = f"parts.{len(state['shares']) - 1}."
        _, inputs, outputs = state[linear + "group_slopes"].shape
        clients, own, _ = state[linear + "own_slopes"].shape
        with torch.random.fork_rng([]):
            blend = cls(inputs, outputs, state["bins"].numpy(), np.zeros(clients, int), own > 0)
        blend.load_state_dict(state)
        return blend.eval()

    def bounded(self, x: Tensor) -> Tensor:
        """Within the training range of each column that has bins: nothing is known beyond it."""
        return torch.minimum(torch.maximum(x, self.ranges[0]), self.ranges[1])

    def own(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if ".own_" in name}

    def forward(self, x: Tensor, clients: Tensor, draws: Tensor | None = None) -> Tensor:
        x = self.bounded(x)
        return torch.stack([part(x, clients) for part in self.parts], 2) @ self.shares


def narrowed(state: State, clients: np.ndarray, group: int) -> State:
    """A blend's state for these clients of one group."""

    def kept() -> Iterator[tuple[str, Tensor]]:
        for name, value in state.items():
            rows = clients if ".own_" in name else [group] if ".group_" in name else None
            yield name, value if rows is None else value[torch.as_tensor(rows)]

    return dict(kept())
