"""Training one fold's trees and effects in the loop: the order of the steps, and when to stop."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import NoReturn

import numpy as np
import torch

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.engine.data import ClientData
from aclmpi.engine.jobs import Job, Output
from aclmpi.methods.partial.blend import tensors_under
from aclmpi.methods.partial.trees.boosting import Boosting, Model
from aclmpi.methods.partial.trees.effects import Effects
from aclmpi.methods.partial.trees.forest import Trees, find_knots
from aclmpi.methods.partial.trees.recipe import Recipe
from aclmpi.methods.partial.trees.rows import (
    TreeInputs,
    arrange_rows,
    part_tensors,
    profile_clients,
    read_rows,
    values_to_bin,
)
from aclmpi.models.state import State
from aclmpi.seeding import torch_seed

# The first steps only tune the effects. The last refits them on all rows; the others grow trees.
TUNING_STEPS = 16
# It looks for a crossing after so many of them.
STEPS_BEFORE_CROSSING = 2
# After so many, tuning ends with the first step that does not lower the held-out loss.
MIN_TUNING_STEPS = 5
# It stops after so many steps that lowered the held-out loss by less than MIN_FALL in all.
PATIENCE = 4
MIN_FALL = 2e-4  # of the log likelihood of a row
MIN_FALL_OF_FOLD = 0.2  # of that of all held-out rows, which counts where they are few
# A finished model is a part that has not seen its fold. Under this prefix it also has the tensors
# that changed when the effects were refitted on all rows.
REFITTED_PREFIX = "refitted/"
REFITTED_TENSORS = ("own_curves", "category_means", "cell_means")

PROFILES = Label("the means of each client's inputs, in a few directions", Content.STATISTIC)
OWN_CURVES = Label("each client's own curve", Content.MODEL)


class TreeWork:
    """One rank's part in the model of one fold. Every call is collective in the team."""

    clients = np.zeros(0, np.int64)  # it scores nobody, since it serves only as a part of a blend
    examples = 0  # it draws no batches

    def __init__(
        self,
        job: Job,
        fold: int,
        *,
        inputs: TreeInputs,
        recipe: Recipe,
        data: ClientData,
        is_here: np.ndarray,
        world: World,
        seed: int,
    ) -> None:
        """`is_here` marks the clients whose rows this rank of the team fits."""
        self.job = job
        self._fold = fold
        self._inputs = inputs
        self._finds_crossing = recipe.finds_crossing
        self._is_here = is_here
        self._task = data.task
        self._world = world
        self._seed = seed

        rows = read_rows(data, inputs.row_counts * is_here)
        own_profiles = profile_clients(rows, inputs).numpy()
        self._profiles = torch.from_numpy(world.aggregator.sum(PROFILES, own_profiles))
        values = values_to_bin(rows, inputs, self._profiles)
        self._knots = find_knots(values.numpy(), int(inputs.row_counts.sum()), world)
        fold_rows = arrange_rows(
            rows,
            inputs,
            values=values,
            knots=self._knots,
            held=job.held_by(fold),
            min_count=data.federation.min_count,
        )
        self._bytes = sum(batch.terms.nbytes for batch in fold_rows.layout.batches)
        self._boosting = Boosting(fold_rows, recipe, data.task, world, offsets=inputs.offsets)
        self._best = self._boosting.model()
        self._lowest_loss = np.inf
        self._steps_waited = 0
        self._finished_model: State = {}

    def step(self, step: int) -> None:
        """Tune, grow or finish. The steps that are left over when it has stopped do nothing."""
        if step == self.job.steps - 1:
            self._finish()
        elif step < TUNING_STEPS:
            self._tune(step)
        elif self._steps_waited < PATIENCE:
            self._boosting.grow(seed=torch_seed(self._seed, "trees", self._fold, step))
            self._keep_if_best()

    def settle(self, done: int) -> np.ndarray:
        """Return zeros, since it has no curve of the training loss."""
        return np.zeros(self.job.curve_points)

    def outputs(self) -> list[Output]:
        """Return the finished model, for the team's first rank to store."""
        to_store = {self._fold: self._finished_model} if self._world.is_root else {}
        return [Output(self.job.groups, _model_of_no_client, to_store)]

    def snapshots(self) -> Iterator[tuple[int, State]]:
        state = {
            "marks": torch.tensor([self._lowest_loss, self._steps_waited], dtype=torch.float64)
        }
        for name, model in (("latest", self._boosting.model()), ("best", self._best)):
            tensors = _to_state(self._of_all_clients(model))
            state |= {f"{name}/{key}": values for key, values in tensors.items()}
        if self._world.is_root:
            yield self._fold, state

    def restore(self, snapshots: Mapping[int, State]) -> None:
        state = snapshots[self._fold]
        self._lowest_loss, steps_waited = state["marks"].tolist()
        self._steps_waited = int(steps_waited)
        self._best = self._of_clients_here(_from_state(tensors_under("best/", state)))
        self._boosting.go_to(self._of_clients_here(_from_state(tensors_under("latest/", state))))

    def model_bytes(self) -> int:
        return self._bytes

    def _tune(self, step: int) -> None:
        if step == STEPS_BEFORE_CROSSING and self._finds_crossing:
            self._boosting.add_crossing()
        if self._steps_waited == 0:
            self._boosting.tune()
            if step + 1 >= MIN_TUNING_STEPS:
                self._keep_if_best()
        if step + 1 == TUNING_STEPS:  # the trees begin with all of their patience
            self._steps_waited = 0

    def _keep_if_best(self) -> None:
        losses = self._boosting.losses()
        loss = losses.held_out
        min_fall = max(MIN_FALL, MIN_FALL_OF_FOLD / max(losses.held_out_rows, 1))
        if loss < self._lowest_loss - min_fall * self._task.dispersion(loss):
            self._best = self._boosting.model()
            self._lowest_loss = loss
            self._steps_waited = 0
        else:
            self._steps_waited += 1

    def _finish(self) -> None:
        self._boosting.go_to(self._best)
        self._boosting.refit_on_all_rows()
        refitted = self._part_tensors(self._boosting.model())
        self._finished_model = self._part_tensors(self._best)
        for name in refitted.keys() & REFITTED_TENSORS:
            self._finished_model[REFITTED_PREFIX + name] = refitted[name]

    def _part_tensors(self, model: Model) -> State:
        whole = self._of_all_clients(model)
        return part_tensors(whole, self._inputs, knots=self._knots, profiles=self._profiles)

    def _of_all_clients(self, model: Model) -> Model:
        """Return the model with the curves of the other ranks' clients too."""
        aggregator = self._world.aggregator
        effects = [
            replace(each, own=aggregator.sum(OWN_CURVES, each.own.copy())) for each in model.effects
        ]
        return replace(model, effects=effects)

    def _of_clients_here(self, model: Model) -> Model:
        effects = [replace(each, own=each.own * self._is_here[:, None]) for each in model.effects]
        return replace(model, effects=effects)


def _to_state(model: Model) -> State:
    state = {f"trees/{name}": values.clone() for name, values in model.trees._asdict().items()}
    for field in fields(Effects):
        by_output = [getattr(each, field.name) for each in model.effects]
        state[f"effects/{field.name}"] = torch.from_numpy(np.stack(by_output))
    if model.crossing:
        state["crossing"] = torch.tensor(model.crossing)
    return state


def _from_state(state: State) -> Model:
    by_field = tensors_under("effects/", state)
    effects = [
        Effects(**{name: values[output].numpy() for name, values in by_field.items()})
        for output in range(len(by_field["shared"]))
    ]
    crossing = tuple(state["crossing"].tolist()) if "crossing" in state else ()
    return Model(trees=Trees(**tensors_under("trees/", state)), effects=effects, crossing=crossing)


def _model_of_no_client(client: int) -> NoReturn:
    raise AssertionError("Trees serve clients only as a part of a blend.")
