"""What a method declares about itself, so that nothing else need test its name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from aclmpi.config import Config, ModelConfig
from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.planning.plan import Plan
from aclmpi.planning.statistics.clients import ClientStatistics


class Needs(NamedTuple):
    """What planning must compute for a method."""

    weights: bool = False  # α*, as the `plan` section configures it
    divergence: bool = False  # that section's, without α*
    summaries: bool = False  # whatever that section says
    sdp: bool = False
    max_clients: int | None = None
    groups: bool = False  # whether it reads `plan.groups`


@dataclass(frozen=True)
class Method:
    plan: Callable[[ClientStatistics], Plan]  # every rank calls it
    rounds: type[RoundMethod] | None = None  # without one, it trains stepwise by its weights
    needs: Callable[[Config], Needs] = lambda _: Needs()
    # Is given each architecture and the shape of an input, and raises InputError if unsuited.
    check_model: Callable[[nn.Module, ModelConfig, tuple[int, ...]], object] | None = None
    averages_weights: bool = False  # of its clients, which then need one architecture
    pools_all: bool = False  # whether its one model is what warm plans start from
    joinable: tuple[str, ...] | bool = (
        False  # whether a new client can get a model; or which outputs
    )
    recommends: bool = False  # whether its groups are advice on who should train together
    groups_from_training: bool = False
    private: str | None = None  # the unit that it can protect
    reads: tuple[str, ...] = ()  # keys or sections that few other methods have a use for
    preference: int = 0  # of a run's methods, the highest answers when none is named

    def outputs(self, name: str) -> tuple[str, ...]:
        return (name, *(self.rounds.also_yields if self.rounds else ()))
