"""The ways in which the ranks of a team, each with a part of the batch, stay in agreement."""

from torch import Tensor

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.shards import Replicated
from aclmpi.distributed.teams import Team
from aclmpi.engine.releasing import release_in_place, sum_over_team
from aclmpi.engine.trainer.batch_norm import SharedBuffers
from aclmpi.engine.trainer.optimisers import Optimiser
from aclmpi.engine.trainer.passes import Batch
from aclmpi.engine.trainer.stacks import ModelStack
from aclmpi.engine.trainer.trainer import Combiner

GRADIENTS = Label("gradients of a batch", Content.MODEL)
LOCAL_WEIGHTS = Label("weights and optimiser state after a rank's local steps", Content.MODEL)
# Stands in for the share of a rank that has no examples, and so a gradient of 0.
TINY_SHARE = 1e-30


class SummedGradients(Combiner[Batch]):
    """Sums the gradients at every step. The `layout` says which rank updates which weights."""

    def __init__(self, stack: ModelStack, team: Team, layout: Replicated) -> None:
        self._stack = stack
        self._team = team
        self._layout = layout
        self._buffers = SharedBuffers(stack.models, team)

    def combine_gradients(self, batch: Batch) -> None:
        self._buffers.note_step(batch.counts, batch.shares)
        release_in_place(self._team, GRADIENTS, self._stack.gradients)
        self._layout.sum(self._stack.gradients)

    def combine_weights(self, step: int) -> None:
        self._layout.share(self._stack.parameters)
        self._buffers.combine()


class OverlappedSums(Combiner[Batch]):
    """Sums one model's gradient while the next model's is being formed."""

    def __init__(self, stack: ModelStack, team: Team) -> None:
        self._team = team
        self._buffers = SharedBuffers(stack.models, team)

    def start_sum(self, gradient: Tensor) -> None:
        """Begin to sum a model's gradient. The gradient source must call it for each model."""
        release_in_place(self._team, GRADIENTS, gradient)
        self._team.reducer.start_sum(gradient)

    def combine_gradients(self, batch: Batch) -> None:
        self._buffers.note_step(batch.counts, batch.shares)
        self._team.reducer.finish()

    def combine_weights(self, step: int) -> None:
        self._buffers.combine()


class LocalSteps(Combiner[Batch]):
    """Lets each rank take `stride` steps by itself, and then averages weights and momenta.

    `shares`, (models, 1), is what this rank's examples weigh in a batch on average. The last of
    all `steps` ends a stride too.
    """

    def __init__(
        self,
        stack: ModelStack,
        team: Team,
        *,
        optimiser: Optimiser,
        shares: Tensor,
        stride: int,
        steps: int,
    ) -> None:
        self._stack = stack
        self._team = team
        self._optimiser = optimiser
        self._shares = shares
        self._stride = stride
        self._steps = steps
        self._buffers = SharedBuffers(stack.models, team)

    def combine_gradients(self, batch: Batch) -> None:
        """Scale this rank's part of each gradient up to stand for the whole."""
        self._buffers.note_step(batch.counts, batch.shares)
        self._stack.gradients.div_(self._shares.clamp(min=TINY_SHARE))

    def combine_weights(self, step: int) -> None:
        done = step + 1
        if done % self._stride != 0 and done != self._steps:
            return
        self._buffers.combine()
        if self._team.world.size == 1:
            return
        self._average(self._stack.parameters)
        for (state,) in self._optimiser.state.values():
            self._average(state)

    def _average(self, flat: Tensor) -> None:
        flat.mul_(self._shares)
        sum_over_team(self._team, LOCAL_WEIGHTS, flat)
