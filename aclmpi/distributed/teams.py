"""Some ranks that train a model together, with communicators of their own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from aclmpi.distributed.reducer import PATIENCE, Reducer
from aclmpi.distributed.world import World

Ranks = tuple[int, ...]


class Team(NamedTuple):
    """`world` numbers the members from 0, and `reducer` sums tensors over them."""

    world: World
    reducer: Reducer

    @classmethod
    def of(cls, reducer: Reducer) -> "Team":
        return cls(reducer.world, reducer)

    def alone(self) -> "Team":
        return Team.of(Reducer(World(self.world.mpi.COMM_SELF), self.reducer.device))


@contextmanager
def form_teams(teams: Sequence[Ranks], everyone: Team) -> Iterator[Team]:
    """Collective: this rank's team among the disjoint `teams`, or else itself alone."""
    world, whole = everyone
    if not teams or len(teams[0]) == world.size:
        yield everyone if teams else everyone.alone()
        return
    place = next((i for i, ranks in enumerate(teams) if world.rank in ranks), None)
    # PyTorch wants every rank to make every group, in one order.
    new_group = partial(torch.distributed.new_group, timeout=PATIENCE)
    groups = [new_group(list(ranks)) if whole.by_torch else None for ranks in teams]
    with world.split(place) as own:
        if own is None or place is None:
            yield everyone.alone()
            return
        yield Team.of(Reducer(own, whole.device, whole.route, groups[place]))
    if whole.by_torch:
        torch.distributed.destroy_process_group(groups[place])
