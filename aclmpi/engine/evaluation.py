"""Scoring each client on its own examples, always in fp32."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor, nn

from aclmpi.data.partitioning.folds import Held
from aclmpi.engine.data import ClientData, DeviceExamples
from aclmpi.engine.jobs import Output
from aclmpi.models.inference import in_batches


def score(
    output: Output, clients: np.ndarray, data: ClientData, label_prior: bool, *, held: Held = ()
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each of `clients` that has test examples, with the task's record of each example.

    With `held`, the training examples in those folds take the place of the test examples.
    """
    part = data.train if held else data.test
    sizes = data.held_counts(held) if held else data.federation.test_sizes
    for users in _split_by_model(clients[sizes[clients] > 0], output.groups):
        model = output.model_of(int(users[0]))
        rows = data.held_rows(users, held) if held else part.rows(users, sizes[users])
        compute = partial(_records, model, data, part, label_prior)
        records = in_batches(model, data.on_device(rows), part.values_each, compute)
        ends = np.cumsum(sizes[users])
        yield from zip(users.tolist(), np.split(records.cpu().numpy(), ends[:-1]), strict=True)


def _split_by_model(clients: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """Return the clients in one array for each model that any of them uses."""
    if len(clients) == 0:
        return []
    in_order = clients[np.argsort(groups[clients], kind="stable")]
    boundaries = np.flatnonzero(np.diff(groups[in_order])) + 1
    return np.split(in_order, boundaries)


def _records(
    model: nn.Module, data: ClientData, part: DeviceExamples, label_prior: bool, rows: Tensor
) -> Tensor:
    return data.records(data.outputs(model, part, rows), part, rows, label_prior)
