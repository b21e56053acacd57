"""How a tensor passes the aggregator before a team sums it in place."""

from torch import Tensor

from aclmpi.distributed.aggregator import Label
from aclmpi.distributed.teams import Team


def release_in_place(team: Team, label: Label, tensor: Tensor) -> None:
    """Make `tensor` what the aggregator lets out under a label. It sends nothing."""
    released = team.world.aggregator.release(label, tensor)
    if released is not tensor:
        tensor.copy_(released)


def sum_over_team(team: Team, label: Label, tensor: Tensor) -> None:
    """Replace `tensor` by its sum over the team. Every rank of the team must call it."""
    release_in_place(team, label, tensor)
    team.reducer.sum(tensor)
