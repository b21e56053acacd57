"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): a gradient matrix travels as two thin factors.

For a matrix M, which is the gradient plus what earlier steps lost, and the last step's factor Q:

    P = orthonormal columns of M Q,    Q = Mᵀ P,    gradient = P Qᵀ,    lost = M − P Qᵀ

Both products are linear in M, so each rank forms them from its own part of the batch, and the
team only sums. Its size then changes nothing but the rounding, and one rank computes the same.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.teams import Team
from aclmpi.engine.releasing import release_in_place, sum_over_team
from aclmpi.engine.trainer.batch_norm import SharedBuffers
from aclmpi.engine.trainer.passes import Batch
from aclmpi.engine.trainer.stacks import ModelStack
from aclmpi.engine.trainer.trainer import Combiner
from aclmpi.models.scopes import Scopes
from aclmpi.seeding import torch_seed

FACTORS = Label("the factors of a batch's compressed gradients", Content.MODEL)
LOST = Label("the part of the gradients that compression has yet to send", Content.MODEL)

# A matrix is sent whole unless its factors are at least so many times smaller.
MIN_SAVING = 2
# Q gets this share of a fixed random matrix. Where a gradient has a lower rank than Q, the
# rounding of sums would otherwise choose the next step's directions.
STEADYING = 1e-3
TINY = 1e-30


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One parameter's place in a model's flat buffers, and in the two messages of a step."""

    weights: slice
    rows: int  # of the matrix; 0 if the parameter is sent whole, in the first message
    first: slice
    second: slice


def lay_out(template: nn.Module, rank: int) -> list[Segment]:
    """Return where each trained parameter goes, if factors have `rank` columns."""
    segments = []
    weights = first = second = slice(0, 0)
    for parameter in Scopes(template).trained.values():
        size = parameter.numel()
        rows = parameter.shape[0] if parameter.ndim > 1 else 1
        columns = size // max(rows, 1)
        is_factored = size and MIN_SAVING * rank * (rows + columns) <= size
        weights = _after(weights, size)
        first = _after(first, rank * rows if is_factored else size)
        second = _after(second, rank * columns if is_factored else 0)
        segments.append(
            Segment(weights=weights, rows=rows if is_factored else 0, first=first, second=second)
        )
    return segments


def values_sent(template: nn.Module, rank: int) -> int:
    """Return how many numbers a team sums for one model in a step."""
    last = lay_out(template, rank)[-1]
    return last.first.stop + last.second.stop


def _after(previous: slice, length: int) -> slice:
    return slice(previous.stop, previous.stop + length)


class CompressedGradients(Combiner[Batch]):
    """Makes each model's gradient its PowerSGD approximation, summed over the team.

    A gradient source that forms one model's gradient after another should call `start_sum` for
    each. A model's first sum then travels during the next models' passes, and its second while
    their factors are formed. No rank waits between two passes: one that has most of a model's batch
    may have little of the next, and only their total work is even.
    """

    def __init__(
        self, stack: ModelStack, team: Team, *, template: nn.Module, rank: int, seed: int
    ) -> None:
        self._stack = stack
        self._team = team
        self._rank = rank
        self._buffers = SharedBuffers(stack.models, team)
        self._segments = lay_out(template, rank)
        self._factored = [segment for segment in self._segments if segment.rows]
        self._whole = [segment for segment in self._segments if not segment.rows]

        models, device = len(stack.models), stack.gradients.device
        last = self._segments[-1]
        generator = torch.Generator().manual_seed(torch_seed(seed, "compression"))
        self._random = torch.randn(1, last.second.stop, generator=generator).to(device)
        # This rank's part of what was lost. Only the team's sum of it has a meaning.
        self._lost = torch.zeros_like(stack.gradients)
        self._first = torch.zeros(models, last.first.stop, device=device)
        self._second = torch.zeros(models, last.second.stop, device=device)

        self._begun = 0  # models whose gradient has come in this step

    @property
    def nbytes(self) -> int:
        """The size of the state that lasts from step to step."""
        return self._lost.nbytes + self._second.nbytes

    def start_sum(self, gradient: Tensor) -> None:
        """Take the next model's gradient, which is complete in the stack."""
        self._send_first(slice(self._begun, self._begun + 1))
        self._begun += 1

    def combine_gradients(self, batch: Batch) -> None:
        self._buffers.note_step(batch.counts, batch.shares)
        all_models = slice(None)
        in_turn = [slice(model, model + 1) for model in range(self._begun)]
        self._begun = 0
        if not in_turn:  # they were formed all at once
            self._send_first(all_models)
        self._team.reducer.finish()

        for segment in self._factored:
            left = self._left(segment, all_models)
            left.copy_(_orthonormal(left))
        for models in in_turn or [all_models]:
            self._send_second(models)
        self._team.reducer.finish()
        self._write_gradients(all_models)

    def combine_weights(self, step: int) -> None:
        self._buffers.combine()

    def gather_state(self) -> dict[str, Tensor]:
        """Return the state with a row for each model. Every rank of the team must call it."""
        lost = self._lost.clone()
        sum_over_team(self._team, LOST, lost)
        return {"compression/lost": lost, "compression/factors": self._second}

    def restore(self, snapshots: Sequence[Mapping[str, Tensor]]) -> None:
        """Take each model's row of `gather_state`. The first rank gets all that was lost."""
        for index, snapshot in enumerate(snapshots):
            self._second[index] = snapshot["compression/factors"]
            if self._team.world.is_root:
                self._lost[index] = snapshot["compression/lost"]

    def _send_first(self, models: slice) -> None:
        """Begin the sum of M Q, and of the parameters that travel whole."""
        gradients, first = self._stack.gradients[models], self._first[models]
        for segment in self._whole:
            first[:, segment.first] = gradients[:, segment.weights]
        for segment in self._factored:
            self._lost[models, segment.weights] += gradients[:, segment.weights]
            product = self._steadied_right(segment, models) @ self._matrices(segment, models).mT
            self._left(segment, models).copy_(product)
        self._start(first)

    def _send_second(self, models: slice) -> None:
        """Begin the sum of Mᵀ P, and keep what this rank's part of it leaves out."""
        for segment in self._factored:
            left, right = self._left(segment, models), self._right(segment, models)
            matrices = self._matrices(segment, models)
            right.copy_(left @ matrices)
            for matrix, own_left, own_right in zip(matrices, left, right, strict=True):
                matrix.addmm_(own_left.T, own_right, alpha=-1)
        self._start(self._second[models])

    def _write_gradients(self, models: slice) -> None:
        gradients = self._stack.gradients[models]
        for segment in self._whole:
            gradients[:, segment.weights] = self._first[models, segment.first]
        for segment in self._factored:
            matrices = gradients[:, segment.weights].unflatten(1, (segment.rows, -1))
            left, right = self._left(segment, models), self._right(segment, models)
            for matrix, own_left, own_right in zip(matrices, left, right, strict=True):
                torch.mm(own_left.T, own_right, out=matrix)

    def _start(self, message: Tensor) -> None:
        release_in_place(self._team, FACTORS, message)
        self._team.reducer.start_sum(message)

    def _matrices(self, segment: Segment, models: slice) -> Tensor:
        """Return this rank's M, as (models, rows, columns)."""
        return self._lost[models, segment.weights].unflatten(1, (segment.rows, -1))

    def _left(self, segment: Segment, models: slice) -> Tensor:
        """Return Pᵀ, as (models, rank, rows)."""
        return self._first[models, segment.first].unflatten(1, (self._rank, -1))

    def _right(self, segment: Segment, models: slice) -> Tensor:
        """Return Qᵀ, as (models, rank, columns)."""
        return self._second[models, segment.second].unflatten(1, (self._rank, -1))

    def _steadied_right(self, segment: Segment, models: slice) -> Tensor:
        """Return the last step's Qᵀ at a length of 1, with a little of the random one added."""
        right = self._second[models, segment.second]
        random = self._random[:, segment.second]
        length = torch.linalg.vector_norm(right, dim=1, keepdim=True).clamp(min=TINY)
        steadied = right / length + random * (STEADYING / math.sqrt(random.shape[1]))
        return steadied.unflatten(1, (self._rank, -1))


def _orthonormal(vectors: Tensor) -> Tensor:
    """Return orthonormal vectors (models, rank, length), as Gram and Schmidt would make them."""
    basis, triangle = torch.linalg.qr(vectors.mT)
    signs = torch.where(triangle.diagonal(dim1=1, dim2=2) < 0, -1.0, 1.0)
    return basis.mT * signs[:, :, None]
