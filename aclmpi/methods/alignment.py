"""FedHeNN's alignment set, and its penalty η (1 − CKA)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import Config, ModelConfig
from aclmpi.config.federated import AlignmentConfig
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.rounds.objective import ClientPenalty
from aclmpi.engine.rounds.round import Round
from aclmpi.methods.cka import cka
from aclmpi.models.inference import in_batches
from aclmpi.models.layers import representation
from aclmpi.seeding import stream

RAW_INPUTS = Label("the raw inputs of FedHeNN's alignment set", Content.PER_ROW)
# By `fed.alignment.schedule`, the power of the round's number by which η grows.
GROWTH_POWERS = {"constant": 0.0, "sqrt": 0.5, "linear": 1.0}


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a client aligns with: some models' representations of the set, and their weights."""

    representations: Sequence[Tensor]
    weights: Sequence[float]


@dataclass(frozen=True, kw_only=True)
class AlignmentSet:
    """The inputs on which one round compares representations."""

    inputs: Tensor  # prepared for a model
    round_number: int
    config: AlignmentConfig
    architectures: Architectures

    @property
    def eta(self) -> float:
        """The strength of the penalty in this round."""
        return self.config.eta * (self.round_number + 1) ** GROWTH_POWERS[self.config.schedule]

    def represent(self, model: nn.Module, client: int) -> Tensor:
        """Return what a model of `client`'s architecture makes of the whole set."""
        rows = torch.arange(len(self.inputs), device=self.inputs.device)
        represent_rows = partial(self._represent_rows, model, client)
        return in_batches(model, rows, self.inputs[0].numel(), represent_rows)

    def penalty(self, target_of: Callable[[int], Target]) -> ClientPenalty:
        """Return the penalty that aligns each client with `target_of(client)`."""
        return partial(self._penalty, target_of)

    def _penalty(
        self, target_of: Callable[[int], Target], model: nn.Module, client: int, step: int
    ) -> Tensor | None:
        """Return η (1 − CKA) on a random part of the set.

        It comes only at every few steps, and is then that many times as strong.
        """
        config = self.config
        if step % config.every:
            return None
        rng = stream(self.architectures.seed, "alignment batch", client, self.round_number, step)
        chosen = rng.permutation(len(self.inputs))[: config.batch]
        rows = torch.from_numpy(chosen).to(self.inputs.device, non_blocking=True)
        with self.architectures.autocast():
            features = self._represent_rows(model, client, rows)
        target = target_of(client)
        theirs = [whole[rows] for whole in target.representations]
        similarity = cka(features, theirs, target.weights, config.kernel)
        return self.eta * config.every * (1 - similarity)

    def _represent_rows(self, model: nn.Module, client: int, rows: Tensor) -> Tensor:
        architecture = self.architectures.of_client[client]
        layer = self.architectures.configs[architecture].layer
        return representation(model, self.inputs[rows], layer)


def draw_alignment_set(round: Round) -> AlignmentSet:
    """Return a round's set: from the public file if there is one, and else from the clients."""
    config = round.config.alignment
    public = round.data.federation.public
    available = round.sizes.sum() if public is None else len(public)
    rng = stream(round.architectures.seed, "alignment set", round.number)
    chosen = np.sort(rng.choice(available, min(available, config.size), replace=False))
    raw = round.ask_inputs(RAW_INPUTS, chosen) if public is None else public[chosen]
    return AlignmentSet(
        inputs=round.data.prepare(round.data.on_device(raw)),
        round_number=round.number,
        config=config,
        architectures=round.architectures,
    )


def draws_from_clients(config: Config) -> bool:
    """Return whether the alignment set is made of clients' examples, and not of public ones."""
    return config.fed.alignment.path is None


def check_representation(model: nn.Module, config: ModelConfig, shape: tuple[int, ...]) -> None:
    """Raise InputError if a model has no representation to align, for inputs of this shape."""
    zeros = torch.zeros(2, *shape)
    in_batches(model, torch.arange(2), 1, lambda rows: representation(model, zeros, config.layer))
