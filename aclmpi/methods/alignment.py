"""FedHeNN's alignment set, and its penalty η (1 − CKA)."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import ModelConfig
from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.methods.cka import cka
from aclmpi.models.inference import in_batches
from aclmpi.models.layers import representation
from aclmpi.seeding import stream

POWERS = {"constant": 0.0, "sqrt": 0.5, "linear": 1.0}
# From a client to the representations that it aligns with, and their weights.
Targets = Callable[[int], tuple[Sequence[Tensor], Sequence[float]]]


def check_representation(model: nn.Module, config: ModelConfig, shape: tuple[int, ...]) -> None:
    zeros = torch.zeros(2, *shape)
    in_batches(model, torch.arange(2), 1, lambda _: representation(model, zeros, config.layer))


class Alignment:
    """One round's set. Making it is collective in the team.

    It moves raw inputs, unless they are public or every rank has read all the clients.
    """

    def __init__(self, method: RoundMethod, number: int) -> None:
        self.architectures, self.data = method.architectures, method.data
        self.number, self.config = number, method.config.alignment
        self.eta = self.config.eta * (number + 1) ** POWERS[self.config.schedule]
        federation, sizes, world = self.data.federation, method.sizes, method.team.world
        rng = stream(self.architectures.seed, "alignment set", number)
        total = sizes.sum() if federation.public is None else len(federation.public)
        chosen = np.sort(rng.choice(total, min(total, self.config.size), replace=False))
        if federation.public is None:
            clients = np.searchsorted(np.cumsum(sizes), chosen, side="right")
            rows = self.data.train.first[clients] + chosen - (np.cumsum(sizes) - sizes)[clients]
            homes, pinned = method.hosting.homes[clients], method.hosting.pinned
            raw = federation.train.x[rows[homes == world.rank] if pinned else rows]
            raw = world.allgather_rows(raw.astype(np.float32), homes) if pinned else raw
        else:
            raw = federation.public[chosen]
        self.x = self.data.prepare(self.data.on_device(raw))

    def layer(self, client: int) -> str | None:
        return self.architectures.configs[self.architectures.of_client[client]].layer

    def represent(self, model: nn.Module, client: int, rows: Tensor | None = None) -> Tensor:
        """What `client`'s kind of model makes of the set, or of some `rows` of it."""
        rows = torch.arange(len(self.x), device=self.x.device) if rows is None else rows
        layer = self.layer(client)
        return in_batches(
            model, rows, self.x[0].numel(), lambda part: representation(model, self.x[part], layer)
        )

    def penalty(self, targets: Targets) -> Callable[[nn.Module, int, int], Tensor | None]:
        return partial(self._penalty, targets)

    def _penalty(self, targets: Targets, model: nn.Module, client: int, step: int) -> Tensor | None:
        """On a random part of the set, at every few steps, and that many times as strong."""
        config = self.config
        if step % config.every:
            return None
        rng = stream(self.architectures.seed, "alignment batch", client, self.number, step)
        rows = self.data.on_device(rng.permutation(len(self.x))[: config.batch])
        with self.architectures.autocast():
            features = representation(model, self.x[rows], self.layer(client))
        theirs, weights = targets(client)
        similarity = cka(features, [target[rows] for target in theirs], weights, config.kernel)
        return self.eta * config.every * (1 - similarity)
