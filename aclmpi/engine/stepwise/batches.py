"""Each model's global batches, drawn alike on every rank of its team, and one rank's part."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from aclmpi.config import TrainConfig
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job
from aclmpi.seeding import stream


class Member(NamedTuple):
    """A rank's place in its team, which decides its part of a batch.

    With `holders`, each client's place, it takes the examples of its own clients. Otherwise it
    takes an equal run of the batch. A batch is in order of client, so it needs only some of them.
    """

    place: int = 0
    size: int = 1
    holders: np.ndarray | None = None

    def run(self, length: int) -> slice:
        return slice(self.place * length // self.size, (self.place + 1) * length // self.size)

    def takes(self, clients: np.ndarray) -> np.ndarray:
        """Which are this rank's, of the examples or the `clients` along the last axis."""
        if self.holders is not None:
            return self.holders[clients] == self.place
        taken = np.zeros(clients.shape, bool)
        taken[..., self.run(clients.shape[-1])] = True
        return taken

    def part(self, job: Job, model: int, config: TrainConfig) -> "Part":
        support, alpha = job.feeders(model)
        if config.gradient == "exact":
            clients, weights = _exact(support, alpha, config.batch)
            taken = self.takes(clients)
            return Part(np.unique(clients[taken]), weights[taken].sum(), taken.sum())
        if self.holders is not None:
            share = alpha[self.takes(support)].sum()
            return Part(support[self.takes(support)], share, share * config.batch)
        run = self.run(config.batch)
        first, last = _places(alpha, np.array([run.start, run.stop]) / config.batch)
        count = run.stop - run.start
        return Part(support[first : last + 1], count / config.batch, count)

    def answers_for(self, job: Job, model: int, config: TrainConfig) -> np.ndarray:
        """The clients of its part that no rank before it has."""
        parts = [self._replace(place=p).part(job, model, config) for p in range(self.place + 1)]
        earlier = [client for part in parts[:-1] for client in part.clients.tolist()]
        return np.setdiff1d(parts[-1].clients, earlier)


class Part(NamedTuple):
    """Of a model's batches: the clients that can be in it, and its mean weight and size."""

    clients: np.ndarray
    weight: float
    examples: float


class Batch(NamedTuple):
    """One step. Model k's examples are the first `counts[k]` of its row; the rest weigh 0."""

    rows: Tensor  # (models, width)
    weights: Tensor
    draws: Tensor | None  # (models, width, any), for random crops and flips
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
        clients, weights = _exact(support, alpha, batch)
        return np.tile(clients, (steps, 1)), np.tile(weights, (steps, 1))
    comb = (rng.random((steps, 1)) + np.arange(batch)) / batch
    return support[_places(alpha, comb)], np.full((steps, batch), 1 / batch)


def _exact(support: np.ndarray, alpha: np.ndarray, batch: int) -> tuple[np.ndarray, np.ndarray]:
    each = -(-batch // len(support))
    return np.repeat(support, each), np.repeat(alpha / each, each)


def _places(alpha: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.cumsum(alpha), points, side="right").clip(max=len(alpha) - 1)


class Batches:
    """Draws a block of steps at a time, so that a step itself copies nothing to the device."""

    def __init__(
        self,
        job: Job,
        models: Sequence[int],
        member: Member,
        data: ClientData,
        config: TrainConfig,
        seed: int,
        draws: int | None = None,
    ) -> None:
        self.job, self.models, self.member = job, models, member
        self.data, self.config, self.seed = data, config, seed
        self.length = int(np.clip(2**13 // config.batch, 1, 64))
        self._block, self._numbers = -1, data.draws if draws is None else draws

    def at(self, step: int) -> Batch:
        block, place = divmod(step, self.length)
        if block != self._block:
            self._block = block
            self._draw(block)
        counts = self._counts[place].tolist()
        part = (place, slice(None), slice(max(counts, default=0)))
        draws = None if self._draws is None else self._draws[part]
        return Batch(self._rows[part], self._weights[part], draws, counts, self._shares[place])

    def _draw(self, block: int) -> None:
        data, config, numbers = self.data, self.config, self._numbers
        exact = config.gradient == "exact"
        drawn = []
        for model in self.models:
            rng = stream(self.seed, "batch", model, block)
            clients, weights = draw(*self.job.feeders(model), config.batch, exact, self.length, rng)
            order, sizes = data.kept(self.job.held_by(model))
            mine, rows = self.member.takes(clients), rng.integers(sizes[clients])
            rows[mine] = order[data.train.first[clients[mine]] + rows[mine]]
            drawn.append((mine, rows, weights, rng.random((*rows.shape, numbers), np.float32)))

        counts = np.array([mine.sum(1) for mine, *_ in drawn], np.int64).reshape(-1, self.length).T
        shape = (*counts.shape, counts.max(initial=0))
        packed = [np.zeros(shape, np.int64), np.zeros(shape, np.float32)]
        packed.append(np.zeros((*shape, numbers), np.float32))
        for k, (mine, *parts) in enumerate(drawn):
            filled = np.arange(shape[2]) < counts[:, k, None]
            for target, part in zip(packed, parts, strict=True):
                target[:, k][filled] = part[mine]
        self._counts, self._shares = counts, packed[1].sum(2)
        self._rows, self._weights = data.on_device(packed[0]), data.on_device(packed[1])
        self._draws = data.on_device(packed[2]) if numbers else None
