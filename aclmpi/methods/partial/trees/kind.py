"""The trees' kind of work: where each fold's model runs, and what it is expected to cost."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from aclmpi.engine.jobs import Job
from aclmpi.engine.kind import Bundle, Demands, ModelFile, WorkContext, WorkKind
from aclmpi.engine.scheduling.costs import CostModel, Curve
from aclmpi.engine.scheduling.probe import Probe
from aclmpi.engine.scheduling.schedule import Assignment, Choice
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.methods.partial.trees.boosting import TREES_A_STEP, Boosting
from aclmpi.methods.partial.trees.forest import LAST_BIN
from aclmpi.methods.partial.trees.recipe import Recipe
from aclmpi.methods.partial.trees.rows import (
    TreeInputs,
    arrange_rows,
    profile_clients,
    read_rows,
    values_to_bin,
)
from aclmpi.methods.partial.trees.work import TUNING_STEPS, TreeWork

# A model stops when it no longer gains, so an estimate takes the steps that one usually makes.
USUAL_STEPS = 25
BYTES_PER_NUMBER = 8
# A rank holds its rows' terms, and about as much again in its clients' inverses.
TERM_COPIES = 2
# A timing takes so many rows at most. A run only compares costs, and is content with fewer.
TIMED_ROWS = 32_768
QUICKLY_TIMED_ROWS = 2048
BRIEF_SECONDS = 0.006
TIMED_KNOTS = torch.linspace(-2, 2, LAST_BIN)


@dataclass(frozen=True, kw_only=True, eq=False)
class TreeFitting(WorkKind):
    """A model for each fold. One rank trains it, or else all ranks whose clients cannot move."""

    inputs: TreeInputs
    recipe: Recipe

    serves_clients = False
    reports_loss = False

    def create_work(self, job: Job, context: WorkContext) -> TreeWork:
        (fold,) = context.assignment.models
        world = context.team.world
        return TreeWork(
            job,
            fold,
            inputs=self.inputs,
            recipe=self.recipe,
            data=context.data,
            is_here=_places_in_team(context.workload, context.assignment) == world.rank,
            world=world,
            seed=context.workload.config.seed,
        )

    def scheduled_models(self, job: Job) -> Sequence[int]:
        return range(job.model_count)

    def curve_shares(self, job: Job, models: Sequence[int]) -> np.ndarray:
        return np.full(len(models), 1 / job.model_count)

    def steps_done(
        self, job: Job, running: Mapping[int, int], stored: Collection[int]
    ) -> dict[int, int]:
        return dict(running) | dict.fromkeys(stored, job.steps)

    def bundles(self, job: Job, workload: Workload, choice: Choice) -> Iterator[Bundle]:
        for fold in range(job.model_count):
            team = workload.pinned_team(job, fold, choice)
            yield Bundle(models=[fold], pinned_team=team, home=fold % workload.ranks)

    def describe_size(self, job: Job) -> str:
        return f"up to {(job.steps - TUNING_STEPS - 1) * TREES_A_STEP} trees a fold"

    def measure(self, job: Job, probe: Probe) -> list[Curve]:
        """Return the seconds of a step that grows trees, by a rank's rows."""
        most_rows = TIMED_ROWS
        if probe.quick:
            most_rows = QUICKLY_TIMED_ROWS
            probe = Probe(probe.workload, probe.data, probe.alone, BRIEF_SECONDS)
        data = probe.data
        row_counts = np.zeros_like(self.inputs.row_counts)
        row_counts[data.federation.mine] = self.inputs.row_counts[data.federation.mine]
        room = most_rows - (np.cumsum(row_counts) - row_counts)
        rows = read_rows(data, np.minimum(row_counts, room).clip(0))

        fold_rows = arrange_rows(
            rows,
            self.inputs,
            values=values_to_bin(rows, self.inputs, profile_clients(rows, self.inputs)),
            knots=TIMED_KNOTS.repeat(self.inputs.binned_count, 1),
            held=job.held_by(0),
            min_count=1,
        )
        boosting = Boosting(
            fold_rows, self.recipe, data.task, probe.alone.world, offsets=self.inputs.offsets
        )
        timings = probe.time_calls({"step": partial(boosting.grow, seed=0)})
        return [Curve(np.array([max(len(rows.x), 1)]), np.array([probe.typical(timings["step"])]))]

    def step_seconds(self, assignment: Assignment, cost_model: CostModel) -> float:
        seconds_by_rows = cost_model.costs.jobs[assignment.job][0]
        most_rows = self._rows_by_rank(assignment, cost_model).max()
        return float(seconds_by_rows(most_rows)) * _busy_share(assignment, cost_model)

    def model_bytes(self, assignment: Assignment, cost_model: CostModel) -> int:
        """Return the bytes of the histograms that the team sums in a mean step."""
        histogram = 2 * BYTES_PER_NUMBER * LAST_BIN * self.inputs.binned_count
        of_step = histogram * self.recipe.leaves * TREES_A_STEP
        return round(of_step * _busy_share(assignment, cost_model))

    def demands(self, assignment: Assignment, cost_model: CostModel) -> Demands:
        inputs = self.inputs
        row_bytes = BYTES_PER_NUMBER * (TERM_COPIES * inputs.basis.width + len(inputs.columns))
        weight_bytes = BYTES_PER_NUMBER * inputs.basis.width * len(inputs.groups)
        return Demands(
            examples=np.zeros(assignment.team_size),
            memory_bytes=self._rows_by_rank(assignment, cost_model) * row_bytes + weight_bytes,
            files=[ModelFile(sender=0, size=weight_bytes)],
        )

    def trial_steps(self, job: Job, wanted: int) -> tuple[int, int]:
        """Time whole models, since their steps differ so much."""
        return 0, job.steps

    def _rows_by_rank(self, assignment: Assignment, cost_model: CostModel) -> np.ndarray:
        places = _places_in_team(cost_model.workload, assignment)
        return np.bincount(places, self.inputs.row_counts, assignment.team_size)


def _places_in_team(workload: Workload, assignment: Assignment) -> np.ndarray:
    """Return, for each client, the place in the team of the rank that fits its rows."""
    holders = workload.holders(assignment)
    return np.zeros_like(workload.owners) if holders is None else holders


def _busy_share(assignment: Assignment, cost_model: CostModel) -> float:
    """Return the share of a model's steps that usually come before it stops."""
    return min(1.0, USUAL_STEPS / cost_model.workload.jobs[assignment.job].steps)
