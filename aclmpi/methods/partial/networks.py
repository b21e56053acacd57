"""The networks of the blend, which take up curves and interactions.

Each leaves out one fold, and stops when its loss there no longer falls.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import vstack
from torch import nn

from aclmpi.engine.architectures import Architectures
from aclmpi.engine.jobs import Job
from aclmpi.engine.stepwise.kind import EnsembleMembers
from aclmpi.methods.partial.blend import BlendShape
from aclmpi.methods.partial.member import (
    ADJACENT_FOLDS,
    FOLDS,
    STRIDED_FOLDS,
    BlendMember,
    BlendRows,
    JobRequest,
    Predictor,
    TrainedMember,
)
from aclmpi.models.inference import in_batches
from aclmpi.models.state import State
from aclmpi.models.table import TableNetwork
from aclmpi.planning.plan import weights_by_size
from aclmpi.seeding import torch_seed

# The folds that each network holds out. A second set of networks cuts the rows in its own way.
HELD = (*STRIDED_FOLDS, *ADJACENT_FOLDS)
# Every step updates all weights. Above so many clients, each only shifts a network's output.
MAX_ADJUSTING_CLIENTS = 1000
# A table with fewer training rows has small batches and a gentle rate, and one with more has large.
FEW_ROWS = 2000
MANY_ROWS = 50_000


@dataclass(frozen=True, kw_only=True)
class Effort:
    """How many networks there are, and how long they train."""

    # Dropping inputs suits noisy tables. Each rate has a network for each fold, and its own share.
    input_dropouts: tuple[float, ...]
    rate: float
    gentle_rate: float
    weight_decay: float
    # A network may see this many times the examples of another method's model,
    allowance: float
    # but takes no more steps than these, or than so many epochs need if that is more.
    most_steps: float = math.inf
    most_epochs: float = math.inf
    checks: int  # of the held-out loss, over all steps
    patience: int


# Trees find most of what a longer training would, and a strong decay makes up for much of the rest.
BESIDE_TREES = Effort(
    input_dropouts=(0.25,),
    rate=8e-3,
    gentle_rate=4e-3,
    weight_decay=1.5,
    allowance=3.0,
    most_steps=350,
    most_epochs=2,
    checks=14,
    patience=4,
)
WITHOUT_TREES = Effort(
    input_dropouts=(0.0, 0.35),
    rate=4e-3,
    gentle_rate=4e-3,
    weight_decay=0.3,
    allowance=7.5,
    checks=60,
    patience=8,
)


class NetworksMember(BlendMember):
    """Small networks, whose hidden units each group and each client rescales and shifts."""

    name = "networks"

    def make_job(
        self, request: JobRequest, architectures: Architectures
    ) -> tuple[Job, Architectures]:
        train = request.train
        shape = request.shape
        federation = request.federation
        sizes = federation.sizes
        offsets = federation.encoding.task.offsets(federation.label_counts.sum(0))
        effort = replace(BESIDE_TREES if request.has_trees else WITHOUT_TREES, **request.settings)
        initialise = partial(
            _initialise,
            seed=request.seed,
            offsets=offsets,
            input_dropouts=effort.input_dropouts,
            tied_clients=np.flatnonzero(~shape.has_own_weights(federation)),
        )
        own_hidden = shape.own_weights and len(sizes) <= MAX_ADJUSTING_CLIENTS
        template = _empty_network(shape, own_hidden=own_hidden).to(architectures.device)
        initialise(template, 0)

        row_count = int(sizes.sum())
        batch = _batch_size(row_count)
        kind = EnsembleMembers(
            architecture=len(architectures.templates),
            settings=_train_settings(batch, effort.weight_decay),
            begin=initialise,
            checks=effort.checks,
        )
        held = HELD[: FOLDS * len(effort.input_dropouts)]
        all_examples_alike = weights_by_size(np.zeros_like(shape.groups), sizes)
        allowed_steps = effort.allowance * train.steps * train.batch / batch
        most_steps = max(effort.most_steps, effort.most_epochs * row_count / batch)
        job = Job(
            name=request.name,
            groups=shape.groups,
            weights=vstack([all_examples_alike] * len(held), "csr"),
            steps=max(1, round(min(allowed_steps, most_steps))),
            lr=effort.gentle_rate if row_count < FEW_ROWS else effort.rate,
            kind=kind,
            part_of=request.method,
            held=held,
            patience=effort.patience if train.patience is None else train.patience,
            trial=(0,),
        )
        return job, replace(architectures, templates=[*architectures.templates, template])

    def load_trained(
        self, models: Sequence[State], shape: BlendShape, rows: BlendRows
    ) -> TrainedMember:
        networks = []
        for state in models:
            network = _empty_network(shape, own_hidden="own_hidden" in state)
            network.load_state_dict(state)
            networks.append(network.to(rows.data.device).eval())

        names = [self.name]
        if len(networks) > FOLDS:
            names = [f"networks, input dropout {rate:g}" for rate in WITHOUT_TREES.input_dropouts]
        predictors = []
        for place, name in enumerate(names):
            numbers = slice(place * FOLDS, min((place + 1) * FOLDS, len(networks)))
            out_of_fold = _out_of_fold_outputs(networks[numbers], HELD[numbers], rows)
            predictors.append(
                Predictor(name=name, parts=networks[numbers], out_of_fold=out_of_fold)
            )
        return TrainedMember(predictors=predictors)

    def rebuild(self, tensors: State, shape: BlendShape) -> TableNetwork | None:
        if "group_hidden" not in tensors:
            return None
        return _empty_network(shape, own_hidden="own_hidden" in tensors)


def _empty_network(shape: BlendShape, *, own_hidden: bool) -> TableNetwork:
    # A module draws its initial weights, which must not move the caller's random stream.
    with torch.random.fork_rng([]):
        return TableNetwork(
            shape.input_count, shape.output_count, shape.bins, shape.groups, own_hidden=own_hidden
        )


def _initialise(
    network: nn.Module,
    number: int,
    *,
    seed: int,
    offsets: np.ndarray,
    input_dropouts: Sequence[float],
    tied_clients: np.ndarray,
) -> None:
    """Make a copy of the template the untrained network of this number."""
    assert isinstance(network, TableNetwork)
    network.initialise(
        seed=torch_seed(seed, "member", number),
        offsets=offsets,
        input_dropout=input_dropouts[number // FOLDS],
    )
    if len(tied_clients):
        network.deny_own_weights(tied_clients)


def _batch_size(example_count: int) -> int:
    if example_count < FEW_ROWS:
        return 64
    if example_count < MANY_ROWS:
        return 256
    return 1024


def _train_settings(batch: int, weight_decay: float) -> dict[str, Any]:
    """Return what takes the place of the config's `train` keys for these networks."""
    return {
        "optimizer": "adamw",
        "momentum": 0.9,
        "weight_decay": weight_decay,
        "batch": batch,
        "gradient": "sampled",
        "schedule": "cosine",
        "local_steps": 1,
        "compress": 0,
    }


def _out_of_fold_outputs(
    networks: Sequence[TableNetwork], held: Sequence[tuple[int, ...]], rows: BlendRows
) -> np.ndarray:
    """Return each row's outputs from the network that held it out; 0 for a row that none did."""
    data = rows.data
    outputs = np.zeros((len(rows.places), data.task.width))
    for network, folds in zip(networks, held, strict=True):
        is_held = np.isin(rows.rows.folds, folds)
        if is_held.any():
            places = data.on_device(rows.places[is_held])
            compute = partial(data.outputs, network, data.train)
            found = in_batches(network, places, data.train.values_each, compute)
            outputs[is_held] = found.cpu().numpy()
    return outputs
