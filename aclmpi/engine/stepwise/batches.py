"""Each model's batches, drawn alike on every rank of its team, of which a rank keeps its part."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aclmpi.config import TrainConfig
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job
from aclmpi.engine.stepwise.drawing import exact_batch, sampled_batches
from aclmpi.engine.stepwise.teammates import Teammate
from aclmpi.engine.trainer.passes import Batch
from aclmpi.seeding import stream

# The size of a block. Random streams are keyed by block, so changing these changes every result.
BLOCK_EXAMPLES = 2**13
MAX_BLOCK_STEPS = 64


@dataclass(frozen=True, kw_only=True)
class _ModelBlock:
    """One model's batches in a block, as (steps, examples) for the whole team."""

    mine: np.ndarray  # whether an example is this rank's
    rows: np.ndarray  # valid where it is
    weights: np.ndarray
    draws: np.ndarray  # (steps, examples, random numbers)


class WeightedBatches:
    """The batches of some models that step together, each drawn by its weights over the clients.

    A block of steps is drawn at a time, so that a step itself copies nothing to the device. Each
    example comes with `draws` random numbers: by default, those that preparing it takes.
    """

    def __init__(
        self,
        job: Job,
        models: Sequence[int],
        teammate: Teammate,
        data: ClientData,
        config: TrainConfig,
        *,
        seed: int,
        draws: int | None = None,
    ) -> None:
        self._job = job
        self._models = models
        self._teammate = teammate
        self._data = data
        self._config = config
        self._seed = seed
        self._draws_each = data.draws if draws is None else draws
        self.block_steps = int(np.clip(BLOCK_EXAMPLES // config.batch, 1, MAX_BLOCK_STEPS))
        self._block: int | None = None

    def at(self, step: int) -> Batch:
        """Return this rank's part of the batches of a step."""
        place = self._seek(step)
        counts = self._counts[place]
        filled = (place, slice(None), slice(max(counts, default=0)))
        return Batch(
            rows=self._rows[filled],
            weights=self._weights[filled],
            draws=None if self._draws is None else self._draws[filled],
            counts=counts,
            shares=self._shares[place],
        )

    def examples_at(self, step: int) -> int:
        """Return the number of examples that this rank has in a step, for all models together."""
        place = self._seek(step)
        return sum(self._counts[place])

    def _seek(self, step: int) -> int:
        """Draw a step's block unless it is at hand, and return the step's place in it."""
        block, place = divmod(step, self.block_steps)
        if block != self._block:
            self._upload([self._draw(model, block) for model in self._models])
            self._block = block
        return place

    def _draw(self, model: int, block: int) -> _ModelBlock:
        rng = stream(self._seed, "batch", model, block)
        clients, weights = self._draw_clients(model, rng)
        usable = self._data.usable_rows(self._job.held_by(model))
        mine = self._teammate.takes(clients)
        # All ranks draw for all examples, so that their streams stay alike.
        rows = rng.integers(usable.counts[clients])
        draws = rng.random((*rows.shape, self._draws_each), np.float32)
        first_rows = self._data.train.first[clients[mine]]
        rows[mine] = usable.order[first_rows + rows[mine]]
        return _ModelBlock(mine=mine, rows=rows, weights=weights, draws=draws)

    def _draw_clients(self, model: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        feeders, alpha = self._job.feeders(model)
        batch = self._config.batch
        if self._config.gradient == "exact":
            clients, weights = exact_batch(feeders, alpha, batch)
            repeats = (self.block_steps, 1)
            return np.tile(clients, repeats), np.tile(weights, repeats)
        return sampled_batches(feeders, alpha, batch=batch, steps=self.block_steps, rng=rng)

    def _upload(self, blocks: list[_ModelBlock]) -> None:
        """Pack this rank's examples to the left, as (steps, models, width), on the device."""
        counts = np.stack([block.mine.sum(1) for block in blocks], axis=1)
        width = counts.max()
        shape = (*counts.shape, width)
        rows = np.zeros(shape, np.int64)
        weights = np.zeros(shape, np.float32)
        draws = np.zeros((*shape, self._draws_each), np.float32)
        for index, block in enumerate(blocks):
            filled = np.arange(width) < counts[:, index, None]
            rows[:, index][filled] = block.rows[block.mine]
            weights[:, index][filled] = block.weights[block.mine]
            draws[:, index][filled] = block.draws[block.mine]
        self._counts: list[list[int]] = counts.tolist()
        self._shares = weights.sum(2)
        self._rows = self._data.on_device(rows)
        self._weights = self._data.on_device(weights)
        self._draws = self._data.on_device(draws) if self._draws_each else None
