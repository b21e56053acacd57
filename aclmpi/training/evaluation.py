"""Scoring each client on its own test examples, always in fp32."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.training.bench import Bench

BATCH_VALUES = 2**17


def in_batches(
    model: nn.Module, rows: Tensor, values_each: int, compute: Callable[[Tensor], Tensor]
) -> Tensor:
    """`compute` over slices of `rows`, with the model in evaluation mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with torch.no_grad():
        parts = [compute(part) for part in rows.split(max(8, BATCH_VALUES // values_each))]
    for module, training in modes.items():
        module.training = training
    return torch.cat(parts)


def test_starts(bench: Bench) -> np.ndarray:
    """Where each client's test examples start, among those of all clients."""
    return np.concatenate([[0], np.cumsum(bench.federation.test_sizes)])


def mark(
    bench: Bench, model: nn.Module, clients: Iterable[int], label_prior: bool, hits: np.ndarray
) -> None:
    """Set in `hits` which test examples `model` gets right, for those `clients` that are here."""
    federation, data = bench.federation, bench.test
    slots = np.flatnonzero(np.isin(federation.mine, list(clients)))
    sizes = np.diff(federation.test.starts)[slots]
    if not sizes.any():
        return
    within = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)

    def right(rows: Tensor) -> Tensor:
        logits = model(bench.inputs(data, rows))
        if label_prior:
            logits = logits + bench.priors[data.slots[rows]]
        return logits.argmax(1) == data.y[rows]

    rows = bench.on_device(within + np.repeat(federation.test.starts[slots], sizes))
    places = within + np.repeat(test_starts(bench)[federation.mine[slots]], sizes)
    hits[places] = in_batches(model, rows, data.x[0].numel(), right).cpu().numpy()
