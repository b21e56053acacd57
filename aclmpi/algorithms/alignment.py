"""FedHeNN's alignment set, and its penalty η (1 − CKA)."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.models.layers import representation
from aclmpi.seeding import stream
from aclmpi.training.bench import Bench
from aclmpi.training.cka import cka
from aclmpi.training.evaluation import in_batches

POWERS = {"constant": 0.0, "sqrt": 0.5, "linear": 1.0}
# From a client to the representations that it aligns with, and their weights.
Targets = Callable[[int], tuple[Sequence[Tensor], Sequence[float]]]


class Alignment:
    """One round's set. Making it is collective, and moves raw inputs unless they are public."""

    def __init__(self, bench: Bench, number: int) -> None:
        self.bench, self.number, self.config = bench, number, bench.config.fed.alignment
        self.eta = self.config.eta * (number + 1) ** POWERS[self.config.schedule]
        federation, rng = bench.federation, stream(bench.config.seed, "alignment set", number)
        total = federation.sizes.sum() if federation.public is None else len(federation.public)
        chosen = np.sort(rng.choice(total, min(total, self.config.size), replace=False))
        if federation.public is None:
            ends = np.cumsum(federation.sizes)
            clients = np.searchsorted(ends, chosen, side="right")
            rows = bench.first_row[clients] + chosen - (ends - federation.sizes)[clients]
            owners = federation.owners[clients]
            own = federation.train.x[rows[owners == bench.world.rank]].astype(np.float32)
            raw = bench.world.allgather_rows(own, owners)
        else:
            raw = federation.public[chosen]
        x = federation.encoding.prepare(bench.on_device(raw))
        self.x = x if bench.built_in else x.contiguous()

    def represent(self, model: nn.Module, client: int, rows: Tensor | None = None) -> Tensor:
        """What `client`'s kind of model makes of the set, or of some `rows` of it."""
        rows = torch.arange(len(self.x), device=self.x.device) if rows is None else rows
        layer = self.bench.architecture(client).layer
        return in_batches(
            model, rows, self.x[0].numel(), lambda part: representation(model, self.x[part], layer)
        )

    def penalty(self, targets: Targets) -> Callable[[nn.Module, int, int], Tensor | None]:
        return partial(self._penalty, targets)

    def _penalty(self, targets: Targets, model: nn.Module, client: int, step: int) -> Tensor | None:
        """On a random part of the set, at every few steps, and that many times as strong."""
        config, bench = self.config, self.bench
        if step % config.every:
            return None
        rng = stream(bench.config.seed, "alignment batch", client, self.number, step)
        rows = bench.on_device(rng.permutation(len(self.x))[: config.batch])
        with bench.autocast():
            features = representation(model, self.x[rows], bench.architecture(client).layer)
        theirs, weights = targets(client)
        similarity = cka(features, [target[rows] for target in theirs], weights, config.kernel)
        return self.eta * config.every * (1 - similarity)
