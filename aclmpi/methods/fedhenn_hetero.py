"""Heterogeneous FedHeNN: each client has its own architecture, and no weights are shared."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
from torch import Tensor

from aclmpi.config import Config
from aclmpi.config.federated import FedConfig
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.engine.rounds.method import RoundMethod
from aclmpi.engine.rounds.objective import LocalObjective
from aclmpi.engine.rounds.round import Round
from aclmpi.methods import baselines, personalized
from aclmpi.methods.alignment import (
    Target,
    check_representation,
    draw_alignment_set,
    draws_from_clients,
)
from aclmpi.methods.method import Method, Needs
from aclmpi.methods.training import InRounds
from aclmpi.planning.plan import Plan
from aclmpi.planning.statistics.clients import ClientStatistics

REPRESENTATIONS = Label("a client's representation of each alignment example", Content.PER_ROW)
PUBLIC_REPRESENTATIONS = Label("what a client's model makes of public examples", Content.MODEL)


class FedHennHetero(RoundMethod):
    """A client aligns with the round's clients, as their models are before they train."""

    global_models = 0
    side_by_side = False
    keeps_models = True

    def begin_round(self, round: Round) -> LocalObjective:
        objective = super().begin_round(round)
        if round.config.alignment.eta == 0:
            return objective
        alignment = draw_alignment_set(round)
        label = PUBLIC_REPRESENTATIONS if round.config.alignment.path else REPRESENTATIONS
        representations = round.ask_drawn(label, alignment.represent)
        target_of = cache(partial(_target, round, representations))
        return replace(objective, penalty=alignment.penalty(target_of))

    def forward_examples(self, config: FedConfig, sizes: np.ndarray) -> float:
        return len(sizes) * config.alignment.size if config.alignment.eta > 0 else 0


def _target(round: Round, representations: dict[int, Tensor], client: int) -> Target:
    """Return the round's representations, weighted by size, or by the client's α* for partners."""
    if round.config.alignment.partners:
        (alpha,) = round.plan_weights[[client]].toarray()
        weights = alpha[round.drawn]
    else:
        weights = round.sizes[round.drawn]
    counts = weights > 0
    return Target(
        representations=[representations[other] for other in round.drawn[counts]],
        weights=(weights[counts] / weights.sum()).tolist(),
    )


def _plan(statistics: ClientStatistics) -> Plan:
    """Return a model for each client. With `partners`, the plan's weights are α*."""
    if statistics.config.fed.alignment.partners:
        return personalized.METHOD.plan(statistics)
    return baselines.local(statistics)


def _needs(config: Config) -> Needs:
    if config.fed.alignment.partners:
        return personalized.METHOD.needs(config)
    return Needs()


METHOD = Method(
    _plan,
    training=InRounds(FedHennHetero),
    needs=_needs,
    check_model=check_representation,
    sends_rows=draws_from_clients,
    reads=("fed.alignment",),
)
