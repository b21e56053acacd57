"""The linear member's kind of work: where it runs, and what it is expected to cost."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from aclmpi.engine.jobs import Job
from aclmpi.engine.kind import Demands, ModelFile, WorkContext, WorkKind
from aclmpi.engine.scheduling.costs import CostModel, Curve
from aclmpi.engine.scheduling.probe import Probe
from aclmpi.engine.scheduling.schedule import Assignment
from aclmpi.methods.partial.blend import BlendShape
from aclmpi.methods.partial.linear_work import STEPS, LinearWork, Stops
from aclmpi.methods.partial.member import STRIDED_FOLDS, blend_rows
from aclmpi.methods.partial.prior_search import PriorSearch
from aclmpi.planning.linear.design import Basis
from aclmpi.planning.linear.lbfgs import StopRule
from aclmpi.planning.linear.model import LinearModel
from aclmpi.planning.linear.rows import rows_at

BYTES_PER_NUMBER = 8
# A search stops when it no longer gains, so an estimate takes the passes over the rows that a
# whole job usually makes. Real tables took from 30 to 410.
USUAL_PASSES = 90
# L-BFGS keeps eight pairs of vectors of the weights' size, and works with a few more.
OPTIMISER_COPIES = 30

# A timing fits a few rows, and about so many input values, for a few passes.
FEW_ROWS = 64
TIMED_VALUES = 2**19
MAX_TIMED_ROWS = 8192
TIMED_PASSES = 5
# What a run spends on the timing. The job's team is fixed, so it need not know the cost well.
BRIEF_SECONDS = 0.004
QUICKLY_TIMED_ROWS = 512


@dataclass(frozen=True, kw_only=True, eq=False)
class LinearFitting(WorkKind):
    """All ranks that loaded clients fit the linear member together, each on its own rows."""

    shape: BlendShape
    client_slopes: bool  # whether each client has slopes of its own
    stops: Stops
    row_counts: np.ndarray  # the rows that each client gives

    step_name = "fit"
    serves_clients = False
    reports_loss = False
    stays_with_owners = True

    def create_work(self, job: Job, context: WorkContext) -> LinearWork:
        team = context.team.world
        rank = context.assignment.ranks[team.rank]
        rows = blend_rows(context.data, seed=context.workload.config.seed, rank=rank)
        return LinearWork(
            job,
            rows,
            team,
            client_slopes=self.client_slopes,
            own_weights=self.shape.own_weights,
            stops=self.stops,
        )

    def describe_size(self, job: Job) -> str:
        return f"up to {job.steps} fits"

    def measure(self, job: Job, probe: Probe) -> list[Curve]:
        """Return the seconds of one pass, with the optimiser's turn, by a rank's rows."""
        many_rows = min(TIMED_VALUES // self.shape.input_count, MAX_TIMED_ROWS)
        sizes = [FEW_ROWS, max(many_rows, 2 * FEW_ROWS)]
        if probe.quick:
            probe = Probe(probe.workload, probe.data, probe.alone, BRIEF_SECONDS)
            sizes = [QUICKLY_TIMED_ROWS]
        priors = PriorSearch.begin(client_slopes=self.client_slopes).best
        # The first pass comes before the first iteration.
        stop = StopRule(
            max_iterations=TIMED_PASSES - 1, relative_fall=-math.inf, largest_gradient=0
        )

        fits = {}
        for size in sizes:
            linear = self._model_to_time(probe, size)
            fits[size] = partial(linear.fit, job.groups, priors, held=STRIDED_FOLDS, stop=stop)
        timings = probe.time_calls(fits)
        seconds = [probe.typical(timings[size]) / TIMED_PASSES for size in sizes]
        return [Curve(np.array(sizes), np.maximum.accumulate(seconds))]

    def step_seconds(self, assignment: Assignment, cost_model: CostModel) -> float:
        pass_seconds = cost_model.costs.jobs[assignment.job][0]
        most_rows = self._rows_by_rank(assignment, cost_model).max()
        return float(pass_seconds(max(most_rows, FEW_ROWS))) * USUAL_PASSES / STEPS

    def model_bytes(self, assignment: Assignment, cost_model: CostModel) -> int:
        """Return the bytes of the gradients that the team sums in a mean step."""
        return self._weight_bytes() * USUAL_PASSES // STEPS

    def demands(self, assignment: Assignment, cost_model: CostModel) -> Demands:
        # A rank holds its rows as inputs, and again in the principal axes.
        row_bytes = 2 * BYTES_PER_NUMBER * self.shape.input_count
        memory = self._rows_by_rank(assignment, cost_model) * row_bytes + self._weight_bytes()
        memory[0] += OPTIMISER_COPIES * self._weight_bytes()
        return Demands(
            examples=np.zeros(assignment.team_size),
            memory_bytes=memory,
            files=[ModelFile(sender=0, size=self._weight_bytes())],
        )

    def trial_steps(self, job: Job, wanted: int) -> tuple[int, int]:
        """Time whole searches, since their steps differ so much."""
        return 0, job.steps

    def _rows_by_rank(self, assignment: Assignment, cost_model: CostModel) -> np.ndarray:
        workload = cost_model.workload
        by_rank = np.bincount(workload.owners, self.row_counts, workload.ranks)
        return by_rank[list(assignment.ranks)]

    def _weight_bytes(self) -> int:
        """Return the size of the lowest level of the weights, over the fits of all folds."""
        groups = self.shape.groups
        slope_nodes = len(groups) if self.client_slopes else int(groups.max()) + 1
        numbers = slope_nodes * self.shape.input_count + len(groups)
        return BYTES_PER_NUMBER * numbers * self.shape.output_count * len(STRIDED_FOLDS)

    def _model_to_time(self, probe: Probe, row_count: int) -> LinearModel:
        """Return a model of so many of this rank's rows, which are repeated if need be."""
        data = probe.data
        places = np.linspace(0, len(data.train.y) - 1, row_count).astype(np.int64)
        x = data.inputs(data.train, data.on_device(places)).cpu().numpy()
        width = self.shape.input_count
        unrotated = Basis(centre=np.zeros(width), axes=np.eye(width), variances=np.ones(width))
        return LinearModel(
            rows_at(data.federation, places, x),
            data.federation.label_counts,
            data.task,
            probe.alone.world,
            basis=unrotated,
        )
