"""Scoring each client on its own examples, always in fp32."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor, nn

from aclmpi.data.federation import Federation
from aclmpi.data.partitioning.folds import Held
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.engine.data import ClientData, DeviceExamples
from aclmpi.engine.jobs import Output
from aclmpi.models.inference import in_batches

SCORED = Label("whether a client has enough test examples to be scored", Content.SIZES)


def find_scored_clients(federation: Federation, world: World) -> np.ndarray:
    """Return a mask of the clients whose test scores may be shown. Every rank must call it.

    Under disclosure a client needs `min_count` test examples, and as many test subjects. If the
    test curve had any other client, subtracting the published scores would give its score.
    """
    is_scored = federation.shown_test_sizes > 0
    if federation.min_count == 1:
        return is_scored
    has_few_subjects = np.zeros(len(is_scored), np.int64)
    for client, keys in zip(federation.mine, federation.test_split_keys, strict=True):
        if keys is not None and len(np.unique(keys)) < federation.min_count:
            has_few_subjects[client] = 1
    return is_scored & (world.aggregator.sum(SCORED, has_few_subjects) == 0)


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
