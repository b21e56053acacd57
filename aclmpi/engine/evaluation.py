"""Scoring each client on its own test examples, always in fp32."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor, nn

from aclmpi.data.partitioning.folds import Held
from aclmpi.engine.data import ClientData, Resident
from aclmpi.engine.jobs import Output
from aclmpi.models.inference import in_batches


def score(
    output: Output, clients: np.ndarray, data: ClientData, label_prior: bool, held: Held = ()
) -> Iterator[tuple[int, np.ndarray]]:
    """Each of `clients` that has test examples, with the task's record of each example.
    With `held`, the training examples in those folds take their place."""
    federation, part = data.federation, data.train if held else data.test
    sizes = federation.fold_counts[:, held].sum(1) if held else federation.test_sizes
    clients = clients[sizes[clients] > 0]
    clients = clients[np.argsort(output.groups[clients], kind="stable")]
    for users in np.split(clients, np.unique(output.groups[clients], return_index=True)[1])[1:]:
        model = output.model_of(int(users[0]))
        rows = data.held_rows(users, held)[0] if held else part.rows(users, sizes[users])
        compute = partial(_records, model, data, part, label_prior)
        found = in_batches(model, data.on_device(rows), part.x[0].numel(), compute)
        parts = np.split(found.cpu().numpy(), np.cumsum(sizes[users])[:-1])
        yield from zip(users.tolist(), parts, strict=True)


def _records(
    model: nn.Module, data: ClientData, part: Resident, label_prior: bool, rows: Tensor
) -> Tensor:
    return data.records(data.outputs(model, part, rows), part, rows, label_prior)
