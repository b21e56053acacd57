"""Trees and effects as one part of a blend, with all that they need as tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.methods.partial.trees.basis import Basis
from aclmpi.methods.partial.trees.batches import make_batches
from aclmpi.methods.partial.trees.forest import Trees, bin_inputs, is_being_traced, sum_trees
from aclmpi.methods.partial.trees.linked import LinkedTrees
from aclmpi.methods.partial.trees.newton import approximate_loss
from aclmpi.methods.partial.trees.profiles import find_profiles
from aclmpi.methods.partial.trees.smoothing import Smoother
from aclmpi.models.personal import Personal
from aclmpi.models.scopes import has_client_rows
from aclmpi.models.state import State
from aclmpi.tasks.task import Task

# The names of a part's tensors that hold `Trees`, in the order of its fields.
TREE_TENSORS = ("split_leaves", "split_columns", "split_thresholds", "leaf_values")
# Those that are means over the folds, when their parts become one.
AVERAGED_TENSORS = ("shared_curve", "own_curves", "curve_variances", "category_means")
# A new client's curve takes so many Newton steps.
ADAPTING_STEPS = 12


class ForestPart(Personal):
    """The sum of trees, everyone's curve, a client's curve, and the means of a row's categories.

    It may also have crossings, which add the mean of a row's cell in each.
    "Outputs" below are those of the task's that are moved; the others stay at their offsets.
    """

    takes_codes = True

    offsets: Tensor  # (the task's width,)
    columns: Tensor  # the inputs that trees split, beside a client's profile and its group
    directions: Tensor  # of the profiles
    own_profiles: nn.Parameter
    knots: Tensor  # for each of the columns, and each number of a profile
    group_number: Tensor  # (groups,)
    slopes: Tensor  # of the `Basis`
    ramps: Tensor
    shared_curve: Tensor  # (terms, outputs)
    own_curves: nn.Parameter  # (clients, terms, outputs)
    curve_variances: Tensor  # (terms, outputs), of the prior of a client's curve
    first_codes: Tensor  # for each coded column, where its means begin
    category_means: Tensor  # (codes, outputs)
    # Only a part with crossings has these.
    cell_strides: Tensor  # (crossings, binned columns)
    first_cells: Tensor  # for each crossing, where its means begin
    cell_means: Tensor  # (cells, outputs)

    def __init__(self, tensors: State, groups: np.ndarray) -> None:
        """`tensors` is its `state_dict`."""
        super().__init__(groups)
        for name, values in sorted(tensors.items()):
            if has_client_rows(name):
                self.register_parameter(name, nn.Parameter(values.clone()))
            else:
                self.register_buffer(name, values.clone())
        self._has_crossings = "cell_means" in tensors
        self.linked_trees = LinkedTrees(self._trees())

    def forward(self, x: Tensor, clients: Tensor, draws: Tensor | None = None) -> Tensor:
        terms = Basis(self.slopes, self.ramps).expand(x)
        curves = self.shared_curve + self.own_curves[clients]
        moved = (terms[..., None] * curves).sum(1)
        # ONNX runtimes fail on empty tensors, so what a part lacks stays out of its graph.
        if len(self.first_codes):
            codes = x[:, -len(self.first_codes) :].long() + self.first_codes
            moved = moved + self.category_means[codes].sum(1)
        bins = self._bin(x, clients)
        if self._has_crossings:
            cells = (bins.long() * self.cell_strides[..., None]).sum(1) + self.first_cells[:, None]
            moved = moved + self.cell_means[cells].sum(0)
        if len(self._trees().values):
            moved = moved + self._sum_trees(bins)
        return self.offsets + nn.functional.pad(moved, (0, len(self.offsets) - moved.shape[1]))

    def _trees(self) -> Trees:
        return Trees(*(getattr(self, name) for name in TREE_TENSORS))

    def _bin(self, x: Tensor, clients: Tensor) -> Tensor:
        values = torch.cat([x.index_select(1, self.columns), self.own_profiles[clients]], 1)
        return bin_rows(values.detach(), self.group_number[self.groups[clients]], self.knots)

    def _sum_trees(self, bins: Tensor) -> Tensor:
        if is_being_traced():
            return self.linked_trees(bins)
        return sum_trees(self._trees(), bins)

    @torch.no_grad()
    def fit_only_client(self, x: Tensor, targets: Tensor, task: Task) -> None:
        """Give its one client, whose curve is 0, the profile and the curve of these rows."""
        only_client = np.zeros(len(x), np.int64)
        self.own_profiles.copy_(find_profiles(x[:, self.columns], only_client, self.directions, 1))
        without_curve = self(x, torch.from_numpy(only_client)).double()
        terms = Basis(self.slopes, self.ramps).expand(x).numpy()
        batches = make_batches(terms, only_client, np.ones(1, bool))
        variances = self.curve_variances.double().numpy()

        curve = np.zeros_like(variances)
        for _ in range(ADAPTING_STEPS):
            fitted = terms @ curve
            outputs = without_curve.clone()
            outputs[:, : curve.shape[1]] += torch.from_numpy(fitted)
            residuals, precisions = approximate_loss(task, outputs, targets)
            for output, wanted in enumerate(residuals + fitted.T):
                smoother = Smoother(batches, precisions[output], variances[:, output])
                (curve[:, output],) = smoother.weights(wanted - smoother.fit(wanted), 1)
        self.own_curves.copy_(torch.from_numpy(curve))


def bin_rows(values: Tensor, groups: Tensor, knots: Tensor) -> Tensor:
    """Return all that a tree may split (columns + 1, rows): the values' bins, and the group."""
    bins = bin_inputs(values, knots)
    return torch.cat([bins, groups[None].to(bins.dtype)])


def average_parts(states: Sequence[State]) -> State:
    """Return the tensors of one part that gives the mean output of the folds' parts."""
    merged = dict(states[0])
    for name in TREE_TENSORS:
        merged[name] = torch.cat([state[name] for state in states])
    merged["leaf_values"] /= len(states)
    for name in AVERAGED_TENSORS:
        merged[name] = torch.stack([state[name] for state in states]).mean(0)
    return merged | _average_crossings(states)


def _average_crossings(states: Sequence[State]) -> State:
    """Return the tensors of each crossing that any fold has. Those of the others count as 0."""
    means_by_strides: dict[tuple[int, ...], Tensor] = {}
    for state in states:
        if "cell_means" in state:
            strides = tuple(state["cell_strides"][0].tolist())
            share = state["cell_means"] / len(states)
            means_by_strides[strides] = means_by_strides.get(strides, 0) + share
    if not means_by_strides:
        return {}
    cell_counts = torch.tensor([len(means) for means in means_by_strides.values()])
    return {
        "cell_strides": torch.tensor(list(means_by_strides)),
        "first_cells": cell_counts.cumsum(0) - cell_counts,
        "cell_means": torch.cat(list(means_by_strides.values())),
    }
