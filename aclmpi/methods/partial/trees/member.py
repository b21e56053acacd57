"""Trees as members of the blend: their job, and the one part that their folds' models become."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.sparse import vstack
from torch import Tensor, nn

from aclmpi.engine.architectures import Architectures
from aclmpi.engine.arithmetic import ceil_div
from aclmpi.engine.jobs import Job
from aclmpi.methods.partial.blend import BlendShape, tensors_under
from aclmpi.methods.partial.member import (
    FOLDS,
    STRIDED_FOLDS,
    BlendMember,
    BlendRows,
    JobRequest,
    Predictor,
    TrainedMember,
)
from aclmpi.methods.partial.trees.boosting import TREES_A_STEP
from aclmpi.methods.partial.trees.kind import TreeFitting
from aclmpi.methods.partial.trees.part import ForestPart, average_parts
from aclmpi.methods.partial.trees.recipe import Recipe
from aclmpi.methods.partial.trees.rows import choose_inputs
from aclmpi.methods.partial.trees.work import REFITTED_PREFIX, TUNING_STEPS
from aclmpi.models.inference import in_batches
from aclmpi.models.personal import Personal
from aclmpi.models.state import State
from aclmpi.planning.plan import weights_by_size
from aclmpi.tasks.task import Task

# A fold's model may have so many trees for each of `train.steps`, up to its recipe's most.
TREES_A_TRAIN_STEP = 4


@dataclass(frozen=True, kw_only=True)
class TreeMember(BlendMember):
    """Boosted trees, fitted to what shrunken effects of the clients and the categories leave."""

    curves: bool  # whether everyone and each client has a curve, or else only an intercept
    recipe: Recipe
    trial: tuple[int, ...] = (0,)  # the folds that train before it may be dropped

    @property
    def name(self) -> str:
        return "trees with curves" if self.curves else "trees"

    def make_job(
        self, request: JobRequest, architectures: Architectures
    ) -> tuple[Job, Architectures]:
        federation = request.federation
        inputs = choose_inputs(request.shape, federation, curves=self.curves, seed=request.seed)
        recipe = replace(self.recipe, **request.settings).for_table(
            column_count=inputs.binned_count, min_count=federation.min_count
        )
        most_trees = min(TREES_A_TRAIN_STEP * request.train.steps, recipe.most_trees)
        all_rows_alike = weights_by_size(np.zeros_like(request.shape.groups), federation.sizes)
        job = Job(
            name=request.name,
            groups=request.shape.groups,
            weights=vstack([all_rows_alike] * FOLDS, "csr"),
            steps=TUNING_STEPS + ceil_div(most_trees, TREES_A_STEP) + 1,
            lr=recipe.rate,
            kind=TreeFitting(inputs=inputs, recipe=recipe),
            part_of=request.method,
            held=STRIDED_FOLDS,
            trial=self.trial,
        )
        return job, architectures

    def load_trained(
        self, models: Sequence[State], shape: BlendShape, rows: BlendRows
    ) -> TrainedMember:
        data = rows.data
        out_of_fold = np.zeros((len(rows.places), shape.output_count))
        refitted = []
        for model, held in zip(models, STRIDED_FOLDS, strict=False):
            tensors = {
                name: values
                for name, values in model.items()
                if not name.startswith(REFITTED_PREFIX)
            }
            refitted.append(tensors | tensors_under(REFITTED_PREFIX, model))
            is_held = np.isin(rows.rows.folds, held)
            if is_held.any():
                part = ForestPart(tensors, shape.groups).to(data.device)
                places = data.on_device(rows.places[is_held])
                compute = partial(data.outputs, part, data.train)
                outputs = in_batches(part, places, data.train.values_each, compute)
                out_of_fold[is_held] = outputs.cpu().numpy()

        part = ForestPart(average_parts(refitted), shape.groups)
        return TrainedMember(
            predictors=[Predictor(name=self.name, parts=[part], out_of_fold=out_of_fold)]
        )

    def rebuild(self, tensors: State, shape: BlendShape) -> ForestPart | None:
        if "leaf_values" not in tensors:
            return None
        return ForestPart(tensors, shape.groups)

    def adapt(
        self,
        part: Personal,
        x: Tensor,
        targets: Tensor,
        *,
        task: Task,
        prior_precision: Mapping[nn.Parameter, float],
    ) -> None:
        """Fit the client's curve under the variances that the part has, one for each term."""
        assert isinstance(part, ForestPart)
        part.fit_only_client(x, targets, task)


# Small trees suit noisy tables and large ones the others, and their errors differ.
TREES = TreeMember(
    curves=False,
    recipe=Recipe(
        leaves=8,
        leaves_if_wide=8,
        leaf_rows=10,
        column_share=0.4,
        most_columns=28,
        most_trees=320,
        rate=0.15,
        leaf_precision=3.0,
    ),
)
TREES_WITH_CURVES = TreeMember(
    curves=True,
    recipe=Recipe(
        leaves=31,
        leaves_if_wide=16,
        leaf_rows=5,
        column_share=0.7,
        most_columns=54,
        most_trees=1200,
        rate=0.15,
        leaf_precision=2.0,
        finds_crossing=True,
    ),
    # It is seldom dropped, and its folds are the longest, so two are begun side by side.
    trial=(0, 1),
)
