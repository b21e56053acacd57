"""Each model's global batches, drawn alike on every rank, and the part that this rank holds."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from aclmpi.seeding import stream
from aclmpi.training.bench import Bench


class Batch(NamedTuple):
    """One step. Model k's examples are the first `counts[k]` of its row; the rest weigh 0."""

    rows: Tensor  # (models, width)
    weights: Tensor
    corners: Tensor | None  # (models, width, 2), for random crops
    counts: list[int]
    shares: np.ndarray  # (models,): the weight of this rank's examples


def draw(
    support: np.ndarray,
    alpha: np.ndarray,
    batch: int,
    exact: bool,
    steps: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The client and the loss weight of each example, both (steps, examples).

    Sampled: the batch is an evenly spaced comb, randomly offset, over the clients' cumulative
    weights. Client j then has α_j of it on average, and always within one example of that.
    Exact: every client gives an equal part of the batch, scaled by its α_j.
    """
    if exact:
        each = -(-batch // len(support))
        clients, weights = np.repeat(support, each), np.repeat(alpha / each, each)
        return np.tile(clients, (steps, 1)), np.tile(weights, (steps, 1))
    comb = (rng.random((steps, 1)) + np.arange(batch)) / batch
    places = np.searchsorted(np.cumsum(alpha), comb, side="right").clip(max=len(support) - 1)
    return support[places], np.full((steps, batch), 1 / batch)


class Batches:
    """Draws a block of steps at a time, so that a step itself copies nothing to the device."""

    def __init__(self, bench: Bench, weights: csr_array, models: list[int]) -> None:
        self.bench, self.weights, self.models = bench, weights, models
        self.length = int(np.clip(2**13 // bench.config.train.batch, 1, 64))
        self._block = -1

    def at(self, step: int) -> Batch:
        block, place = divmod(step, self.length)
        if block != self._block:
            self._block = block
            self._draw(block)
        counts = self._counts[place].tolist()
        part = (place, slice(None), slice(max(counts, default=0)))
        corners = None if self._corners is None else self._corners[part]
        return Batch(self._rows[part], self._weights[part], corners, counts, self._shares[place])

    def _draw(self, block: int) -> None:
        bench, config = self.bench, self.bench.config
        cropping = bench.federation.encoding.crop is not None
        drawn = []
        for model in self.models:
            rng = stream(config.seed, "batch", model, block)
            span = slice(*self.weights.indptr[model : model + 2])
            support, alpha = self.weights.indices[span], self.weights.data[span]
            exact = config.train.gradient == "exact"
            clients, weights = draw(support, alpha, config.train.batch, exact, self.length, rng)
            rows = bench.first_row[clients] + rng.integers(bench.federation.sizes[clients])
            corners = rng.random((*rows.shape, 2 * cropping), np.float32)
            drawn.append(
                (bench.federation.owners[clients] == bench.world.rank, rows, weights, corners)
            )

        counts = np.array([mine.sum(1) for mine, *_ in drawn], np.int64).reshape(-1, self.length).T
        shape = (*counts.shape, counts.max(initial=0))
        packed = [np.zeros(shape, np.int64), np.zeros(shape, np.float32)]
        packed.append(np.zeros((*shape, 2 * cropping), np.float32))
        for k, (mine, *parts) in enumerate(drawn):
            filled = np.arange(shape[2]) < counts[:, k, None]
            for target, part in zip(packed, parts, strict=True):
                target[:, k][filled] = part[mine]
        self._counts, self._shares = counts, packed[1].sum(2)
        self._rows, self._weights = bench.on_device(packed[0]), bench.on_device(packed[1])
        self._corners = bench.on_device(packed[2]) if cropping else None
