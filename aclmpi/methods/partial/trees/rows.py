"""From a rank's examples to what `boosting` works on, and from its model to a part's tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aclmpi.data.federation import Federation
from aclmpi.data.partitioning.folds import Held
from aclmpi.engine.data import ClientData
from aclmpi.methods.partial.blend import BlendShape
from aclmpi.methods.partial.trees.basis import Basis, choose_basis, intercept_only
from aclmpi.methods.partial.trees.batches import make_batches
from aclmpi.methods.partial.trees.boosting import FoldRows, Model
from aclmpi.methods.partial.trees.crossing import cell_strides
from aclmpi.methods.partial.trees.effects import Layout
from aclmpi.methods.partial.trees.forest import LAST_BIN, NO_KNOT
from aclmpi.methods.partial.trees.newton import moved_outputs
from aclmpi.methods.partial.trees.part import TREE_TENSORS, bin_rows
from aclmpi.methods.partial.trees.profiles import PROFILE_WIDTH, draw_directions, find_profiles
from aclmpi.models.state import State
from aclmpi.planning.linear.design import Rows
from aclmpi.planning.linear.rows import rows_at, rows_per_client

# Over all clients, trees are fitted to about so many rows at most, and so many values.
MAX_ROWS = 1_000_000
MAX_VALUES = 2**26


@dataclass(frozen=True, kw_only=True, eq=False)
class TreeInputs:
    """What a member's models are built on. It is alike on all ranks, and for all folds."""

    columns: Tensor  # the inputs that it uses
    directions: Tensor  # of the clients' profiles
    basis: Basis
    code_counts: np.ndarray  # of each coded column
    offsets: np.ndarray  # of the task's outputs
    groups: np.ndarray  # each client's
    has_own_weights: np.ndarray
    row_counts: np.ndarray  # the rows that each client gives

    @property
    def binned_count(self) -> int:
        """The number of columns that have knots: the inputs that it uses, and a profile's."""
        return len(self.columns) + PROFILE_WIDTH

    @property
    def first_codes(self) -> np.ndarray:
        """Where each coded column's values begin, among those of all."""
        return np.cumsum(self.code_counts) - self.code_counts


def choose_inputs(
    shape: BlendShape, federation: Federation, *, curves: bool, seed: int
) -> TreeInputs:
    """Return the inputs of a member whose clients have `curves`, or else only intercepts."""
    encoding = federation.encoding
    is_used = np.ones(shape.input_count, bool)
    for column in encoding.coded_columns:
        is_used[column.one_hot] = False  # its means say the same, for all of its values
    columns = np.flatnonzero(is_used if is_used.any() else ~is_used)

    limit = rows_per_client(federation, max_rows=MAX_ROWS, max_values=MAX_VALUES)
    row_counts = np.minimum(federation.sizes, limit)
    basis = intercept_only()
    if curves:
        basis = choose_basis(
            columns,
            shape.bins,
            rows=int(row_counts.sum()),
            clients=len(row_counts),
            outputs=moved_outputs(encoding.task),
        )
    return TreeInputs(
        columns=torch.from_numpy(columns),
        directions=draw_directions(len(columns), seed=seed) * shape.own_weights,
        basis=basis,
        code_counts=np.array([column.count for column in encoding.coded_columns], np.int64),
        offsets=encoding.task.offsets(federation.label_counts.sum(0)),
        groups=shape.groups,
        has_own_weights=shape.has_own_weights(federation),
        row_counts=row_counts,
    )


def read_rows(data: ClientData, row_counts: np.ndarray) -> Rows:
    """Return so many evenly spaced training rows of each client, with their codes."""
    clients = np.repeat(np.arange(len(row_counts)), row_counts)
    within = _places_within_clients(clients) * data.federation.sizes[clients] // row_counts[clients]
    places = data.train.first[clients] + within
    x = data.inputs(data.train, data.on_device(places), with_codes=True)
    return rows_at(data.federation, places, x.cpu().numpy())


def profile_clients(rows: Rows, inputs: TreeInputs) -> Tensor:
    """Return every client's profile. It is 0 for one without own weights, or without rows here."""
    x = torch.from_numpy(rows.x)[:, inputs.columns]
    profiles = find_profiles(x, rows.clients, inputs.directions, len(inputs.groups))
    return profiles * torch.from_numpy(inputs.has_own_weights)[:, None]


def values_to_bin(rows: Rows, inputs: TreeInputs, profiles: Tensor) -> Tensor:
    """Return the inputs that trees split, and then the profile of each row's client."""
    return torch.cat([torch.from_numpy(rows.x)[:, inputs.columns], profiles[rows.clients]], 1)


def arrange_rows(
    rows: Rows, inputs: TreeInputs, *, values: Tensor, knots: Tensor, held: Held, min_count: int
) -> FoldRows:
    """Return a rank's rows as the model of one fold takes them, given `values_to_bin`."""
    groups = _group_numbers(inputs)[inputs.groups[rows.clients]]
    first_rows = np.cumsum(inputs.row_counts) - inputs.row_counts
    return FoldRows(
        layout=_lay_out(rows, inputs, min_count),
        bins=bin_rows(values, groups, knots),
        bin_counts=_count_bins(inputs, knots),
        input_count=len(inputs.columns),
        targets=rows.y,
        is_held=np.isin(rows.folds, held),
        positions=first_rows[rows.clients] + _places_within_clients(rows.clients),
        total=int(inputs.row_counts.sum()),
    )


def part_tensors(model: Model, inputs: TreeInputs, *, knots: Tensor, profiles: Tensor) -> State:
    """Return the `state_dict` of the `ForestPart` that is this model."""

    def of_outputs(field: str) -> Tensor:
        return torch.from_numpy(np.stack([getattr(each, field) for each in model.effects], -1))

    means = of_outputs("means")
    code_count = inputs.code_counts.sum()
    tensors = {
        **dict(zip(TREE_TENSORS, model.trees, strict=True)),
        "offsets": torch.from_numpy(inputs.offsets),
        "columns": inputs.columns,
        "directions": inputs.directions,
        "own_profiles": profiles,
        "knots": knots,
        "group_number": _group_numbers(inputs),
        "slopes": inputs.basis.slopes,
        "ramps": inputs.basis.ramps,
        "shared_curve": of_outputs("shared"),
        "own_curves": of_outputs("own"),
        "curve_variances": of_outputs("own_variances"),
        "first_codes": torch.from_numpy(inputs.first_codes),
        "category_means": means[:code_count],
    }
    if model.crossing:
        strides = cell_strides(model.crossing, _count_bins(inputs, knots))
        tensors["cell_strides"] = torch.from_numpy(strides)[None]
        tensors["first_cells"] = torch.zeros(1, dtype=torch.int64)
        tensors["cell_means"] = means[code_count:]
    return {
        name: values.to(torch.float32 if values.is_floating_point() else values.dtype, copy=True)
        for name, values in tensors.items()
    }


def _lay_out(rows: Rows, inputs: TreeInputs, min_count: int) -> Layout:
    column_count = len(inputs.code_counts)
    codes = rows.x[:, rows.x.shape[1] - column_count :].astype(np.int64) + inputs.first_codes
    has_mean = np.ones(inputs.code_counts.sum(), bool)
    has_mean[inputs.first_codes] = False  # the code of a value that is missing or unknown
    if column_count and min_count > 1:
        # A client that has a value too rarely to name it adds nothing to that value's sums.
        pairs = rows.clients[:, None] * len(has_mean) + codes
        _, pair_numbers, counts = np.unique(pairs.ravel(), return_inverse=True, return_counts=True)
        is_rare = counts[pair_numbers].reshape(codes.shape) < min_count
        codes = np.where(is_rare, inputs.first_codes, codes)

    terms = inputs.basis.expand(torch.from_numpy(rows.x)).numpy()
    return Layout(
        row_count=len(rows.x),
        client_count=len(inputs.groups),
        batches=make_batches(terms, rows.clients, inputs.has_own_weights),
        shared_blocks=inputs.basis.blocks(pool_slopes=True),
        own_blocks=inputs.basis.blocks(pool_slopes=False),
        codes=np.ascontiguousarray(codes.T),
        column_of_code=np.repeat(np.arange(column_count), inputs.code_counts),
        has_mean=has_mean,
    )


def _count_bins(inputs: TreeInputs, knots: Tensor) -> np.ndarray:
    """Return the number of bins of each column that has knots, and then of the group."""
    return np.append((knots < NO_KNOT).sum(1), _group_numbers(inputs).max()) + 1


def _group_numbers(inputs: TreeInputs) -> Tensor:
    return torch.arange(int(inputs.groups.max()) + 1).clamp(max=LAST_BIN)


def _places_within_clients(clients: np.ndarray) -> np.ndarray:
    """Return each row's place among its client's, for rows in the order of their `clients`."""
    return np.arange(len(clients)) - np.searchsorted(clients, clients)
