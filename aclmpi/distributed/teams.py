"""Some ranks that train a model together, with communicators of their own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from aclmpi.distributed.reducer import PATIENCE, Reducer
from aclmpi.distributed.world import World

Ranks = tuple[int, ...]


class Team(NamedTuple):
    """Ranks that work together. `world` numbers them from 0, and `reducer` sums their tensors."""

    world: World
    reducer: Reducer

    @classmethod
    def of(cls, reducer: Reducer) -> "Team":
        """Return the team of the ranks that this reducer sums over."""
        return cls(reducer.world, reducer)

    def alone(self) -> "Team":
        """Return a team of this rank alone, on the same device."""
        world = World(self.world.mpi.COMM_SELF)
        world.aggregator = self.world.aggregator.for_world(world)
        return Team.of(Reducer(world, self.reducer.device))


@contextmanager
def form_teams(teams: Sequence[Ranks], everyone: Team) -> Iterator[Team]:
    """Give this rank's team among the disjoint `teams`, or else a team of itself alone.

    Every rank must enter it. The teams' communicators are freed at the end of the block.
    """
    world, reducer = everyone
    if not teams:
        yield everyone.alone()
        return
    if len(teams[0]) == world.size:
        yield everyone
        return

    place = next((place for place, ranks in enumerate(teams) if world.rank in ranks), None)
    groups = []
    if reducer.by_torch:
        # PyTorch wants every rank to make every group, in one order.
        groups = [torch.distributed.new_group(list(ranks), timeout=PATIENCE) for ranks in teams]
    with world.split(place) as team_world:
        if team_world is None or place is None:
            yield everyone.alone()
            return
        group = groups[place] if groups else None
        yield Team.of(Reducer(team_world, reducer.device, reducer.route, group))
    if groups:
        torch.distributed.destroy_process_group(group)
