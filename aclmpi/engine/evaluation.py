"""Scoring each client on its own test examples, always in fp32."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor, nn

from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Output
from aclmpi.models.inference import in_batches


def score(
    output: Output, clients: np.ndarray, data: ClientData, label_prior: bool
) -> Iterator[tuple[int, np.ndarray]]:
    """Each of `clients` that has test examples, with the task's record of each example."""
    sizes = data.federation.test_sizes
    clients = clients[sizes[clients] > 0]
    clients = clients[np.argsort(output.groups[clients], kind="stable")]
    for users in np.split(clients, np.unique(output.groups[clients], return_index=True)[1])[1:]:
        model, rows = output.model_of(int(users[0])), data.test.rows(users, sizes[users])
        compute = partial(_records, model, data, label_prior)
        found = in_batches(model, data.on_device(rows), data.test.x[0].numel(), compute)
        parts = np.split(found.cpu().numpy(), np.cumsum(sizes[users])[:-1])
        yield from zip(users.tolist(), parts, strict=True)


def _records(model: nn.Module, data: ClientData, label_prior: bool, rows: Tensor) -> Tensor:
    return data.records(model(data.inputs(data.test, rows)), rows, label_prior)
