"""What a member of the blend does. A new one is a file with such a class, and a line in `registry`.

- Fitting: `make_job` gives the loop a job, which it schedules, estimates and checkpoints.
- Dropping: if the job has `trial` models, one holds out the first of STRIDED_FOLDS. A member with
  a hurdle in `registry` trains its other models only if it clears that.
- Predicting: `load_trained` turns that job's models into parts, with their out-of-fold outputs.
- Storing: a part keeps all that it learnt in its `state_dict`, and `rebuild` knows that again.
- Adapting: `adapt` fits a part's `own_` parameters to a new client.
- Exporting: a part's `forward` is traced, so it may use only operations that ONNX has.

A part is a `Personal` module, from inputs and their clients to the task's outputs. A client with
fewer than `federation.min_count` rows must keep own weights of 0, which could else give a row away.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from aclmpi.config import TrainConfig
from aclmpi.data.federation import Federation
from aclmpi.data.partitioning import folds
from aclmpi.engine.architectures import Architectures
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job
from aclmpi.methods.partial.blend import BlendShape
from aclmpi.models.personal import Personal
from aclmpi.models.state import State
from aclmpi.planning.linear.design import Rows
from aclmpi.planning.linear.fitter import fit_parameters
from aclmpi.planning.linear.rows import choose_rows, rows_at
from aclmpi.tasks.task import Task

# Members are cross-validated on so many folds.
FOLDS = 4
# Two ways to join the data's eight folds into four. Each entry is what one fit holds out.
STRIDED_FOLDS: tuple[folds.Held, ...] = tuple((k, k + FOLDS) for k in range(FOLDS))
ADJACENT_FOLDS: tuple[folds.Held, ...] = tuple((2 * k, 2 * k + 1) for k in range(FOLDS))


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    """What a member is told when it is asked for its job."""

    name: str  # of the job
    method: str  # whose blend it is for
    shape: BlendShape
    train: TrainConfig
    seed: int
    federation: Federation
    has_trees: bool  # whether the blend has them among its members
    settings: Mapping[str, Any]  # that the plan gives this member, in place of its own


@dataclass(frozen=True, kw_only=True)
class BlendRows:
    """The training rows of this rank's clients on which the members are compared."""

    data: ClientData
    places: np.ndarray  # in `data.train`
    rows: Rows  # the same examples, on the host


def blend_rows(data: ClientData, *, seed: int, rank: int) -> BlendRows:
    """Return the rows of the clients that `rank`, which is this one, loaded."""
    places = choose_rows(data.federation, seed=seed, rank=rank)
    x = data.inputs(data.train, data.on_device(places)).cpu().numpy()
    return BlendRows(data=data, places=places, rows=rows_at(data.federation, places, x))


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """Parts that get one share of the blend, which they divide equally."""

    name: str  # in results.json
    parts: Sequence[Personal]
    # (rows, outputs): for each of the `BlendRows`, the output of a model that did not train on it.
    out_of_fold: np.ndarray
    # A new client's prior precision, by the name of an `own_` parameter. For one that is not
    # named here, the prior follows how the training clients' values spread.
    prior_precision: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TrainedMember:
    """What a member brings to the blend."""

    predictors: list[Predictor]
    details: dict[str, Any] = field(default_factory=dict)  # for `blend` in results.json


class BlendMember(Protocol):
    """One kind of model in the blend. It holds no state. Subclass this to inherit `adapt`."""

    @property
    def name(self) -> str:
        """What results.json calls it, if it is dropped."""

    def make_job(
        self, request: JobRequest, architectures: Architectures
    ) -> tuple[Job, Architectures]:
        """Return the job that fits it on folds, and `architectures` with any network it adds."""

    def load_trained(
        self, models: Sequence[State], shape: BlendShape, rows: BlendRows
    ) -> TrainedMember:
        """Return its parts and their outputs, from the models that its job stored.

        These are all of the job's models, or else its `trial` ones, whose outputs then count only
        on the first fold. Every rank calls it, with its own rows. It must not talk to the others.
        """

    def rebuild(self, tensors: State, shape: BlendShape) -> Personal | None:
        """Return a part that can load these stored tensors, or None if they are not its own."""

    def adapt(
        self,
        part: Personal,
        x: Tensor,
        targets: Tensor,
        *,
        task: Task,
        prior_precision: Mapping[nn.Parameter, float],
    ) -> None:
        """Fit the own parameters of a part of one client, which are 0, to that client's examples.

        By default they take their posterior mode, while all other weights stay as they are.
        """
        if not prior_precision:
            return
        only_client = x.new_zeros(len(x)).long()
        fit_parameters(lambda: task.losses(part(x, only_client), targets), prior_precision)
