"""Fitting trees and effects by turns, with one fold held out (after Sigrist's GPBoost, JMLR 2022).

Every step first replaces the task's loss by a quadratic. A *tuning* step then refits the effects
and their variances. A *growing* step adds a few trees, each fitted to what the effects leave, and
refits the effects in between.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.methods.partial.trees.crossing import count_cells, find_crossing, with_cells
from aclmpi.methods.partial.trees.effects import Effects, EffectsFit, Layout, start_effects
from aclmpi.methods.partial.trees.forest import (
    Trees,
    find_leaves,
    idle_trees,
    join_trees,
    sum_trees,
)
from aclmpi.methods.partial.trees.growing import Grower
from aclmpi.methods.partial.trees.newton import Quadratic, approximate_loss, moved_outputs, widen
from aclmpi.methods.partial.trees.recipe import Recipe
from aclmpi.seeding import stream
from aclmpi.tasks.task import Task

TREES_A_STEP = 8
TREES_A_REFIT = 4
# The refits by which the effects take in the held-out rows at the end.
FINAL_REFITS = 4
# A step's trees find their splits on this share of the training rows, within these bounds.
BAG_SHARE = 0.5
BAG_RANGE = (200, 50_000)
MIN_DISPERSION = 1e-6
# However much the effects could fit, this share of the rows counts as left to judge the noise by.
MIN_FREE_SHARE = 0.05

LEAF_SUMS = Label("a tree's sums of residuals and weights in each leaf", Content.MODEL)
TOTAL_PRECISION = Label("the sum of the rows' weights in the trees' loss", Content.STATISTIC)
LOSS_TOTALS = Label("the trees' losses on training and on held-out rows", Content.STATISTIC)


@dataclass(frozen=True, kw_only=True)
class FoldRows:
    """A rank's rows, as one fold's model sees them."""

    layout: Layout
    bins: Tensor  # (columns, rows)
    bin_counts: np.ndarray  # of each column
    input_count: int  # so many first columns are a row's inputs; the others describe its client
    targets: Tensor
    is_held: np.ndarray
    positions: np.ndarray  # among the rows of all ranks, in the order of the clients
    total: int  # the rows of all ranks


@dataclass(frozen=True, kw_only=True)
class Model:
    """What has been learnt."""

    trees: Trees
    effects: list[Effects]  # for each output that is moved
    # The columns of its crossing, if it has one. The means of those cells come last in `effects`.
    crossing: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class _Draw:
    """The rows on which a step's trees find their splits."""

    rows: np.ndarray
    scales: np.ndarray | float  # of all rows' gradients, which make up for unequal chances


@dataclass(frozen=True, kw_only=True)
class Losses:
    """A model's mean losses over all ranks."""

    training: float
    held_out: float
    training_rows: int
    held_out_rows: int


class Boosting:
    """One fold's model in training, on one rank of its team. Every rank makes every call."""

    def __init__(
        self, rows: FoldRows, recipe: Recipe, task: Task, world: World, *, offsets: np.ndarray
    ) -> None:
        self._rows = rows
        self._recipe = recipe
        self._task = task
        self._world = world
        self._offsets = offsets
        self._grower = Grower(rows.bins.numpy(), rows.bin_counts, recipe.tree_shape, world)
        self._output_count = moved_outputs(task)
        no_trees = idle_trees(0, splits=recipe.leaves - 1, outputs=self._output_count)
        self._trees = no_trees
        self._tree_values = np.zeros((self._output_count, rows.layout.row_count))
        self.go_to(Model(trees=no_trees, effects=[start_effects(rows.layout)] * self._output_count))

    def go_to(self, model: Model) -> None:
        """Go on from an earlier or a later state of the same model."""
        rows = self._rows
        layout = with_cells(rows.layout, model.crossing, rows.bins.numpy(), rows.bin_counts)
        common = min(len(self._trees.values), len(model.trees.values))
        for sign, trees in ((-1, self._trees), (1, model.trees)):
            beyond = Trees(*(tensor[common:] for tensor in trees))
            self._tree_values += sign * sum_trees(beyond, self._rows.bins).T.numpy()
        self._trees = model.trees
        self._crossing = model.crossing
        self._fits = [EffectsFit(layout, each, self._world.aggregator) for each in model.effects]

    def model(self) -> Model:
        """Return the model as it stands."""
        effects = [fit.effects() for fit in self._fits]
        return Model(trees=self._trees, effects=effects, crossing=self._crossing)

    def losses(self) -> Losses:
        """Return the losses as the model stands. All ranks get exactly the same."""
        is_held = self._rows.is_held
        losses = self._task.losses(self._outputs(), self._rows.targets).numpy()
        own_sums = np.array([np.bincount(is_held, losses, 2), np.bincount(is_held, None, 2)], float)
        aggregator = self._world.aggregator
        totals, counts = aggregator.broadcast(LOSS_TOTALS, aggregator.sum(LOSS_TOTALS, own_sums))
        training, held_out = totals / counts.clip(1)
        return Losses(
            training=training,
            held_out=held_out,
            training_rows=int(counts[0]),
            held_out_rows=int(counts[1]),
        )

    def tune(self) -> None:
        """Refit all effects, and move their variances."""
        residuals, _ = self._linearise(~self._rows.is_held)
        freedoms = [fit.solve_all(own)[1] for fit, own in zip(self._fits, residuals, strict=True)]

        losses = self.losses()
        used_share = sum(freedom.total for freedom in freedoms) / max(losses.training_rows, 1)
        unseen_loss = losses.training / max(1 - used_share, MIN_FREE_SHARE)
        dispersion = max(self._task.dispersion(unseen_loss), MIN_DISPERSION)
        for fit, freedom in zip(self._fits, freedoms, strict=True):
            fit.update_variances(freedom, dispersion, least_own=self._recipe.least_variance)

    def add_crossing(self) -> None:
        """Look for a crossing in what the effects leave, and give its cells means of 0."""
        rows = self._rows
        inputs = slice(rows.input_count)
        loss = Quadratic(*self._linearise(~rows.is_held))
        crossing = find_crossing(
            rows.bins.numpy()[inputs], rows.bin_counts[inputs], loss, self._world.aggregator
        )
        if crossing is None:
            return
        no_means = np.zeros(count_cells(crossing.columns, rows.bin_counts))
        effects = [
            replace(
                each,
                means=np.append(each.means, no_means),
                mean_variances=np.append(each.mean_variances, variance),
            )
            for each, variance in zip(self.model().effects, crossing.variances, strict=True)
        ]
        self.go_to(Model(trees=self._trees, effects=effects, crossing=crossing.columns))

    def grow(self, *, seed: int) -> None:
        """Add TREES_A_STEP trees. `seed` must differ from step to step."""
        if self._rows.bin_counts.max() == 1:  # no input varies
            return
        residuals, precisions = self._linearise(~self._rows.is_held)
        rng = stream(seed, "bag")
        trees = [self._trees]
        drawn = self._draw_bag(precisions, rng)
        with self._grower.on_rows(drawn.rows, seed=int(rng.integers(2**31))) as bag:
            for number in range(TREES_A_STEP):
                # The outputs take turns to shape a tree, whose leaves then serve them all.
                output = (len(self._trees.values) + number) % self._output_count
                gradients = -precisions[output] * residuals[output] * drawn.scales
                tree = bag.grow(gradients, outputs=self._output_count)
                residuals -= self._fit_leaves(tree, residuals, precisions)
                trees.append(tree)
                if (number + 1) % TREES_A_REFIT == 0:
                    residuals = self._solve_local(residuals)
        self._trees = join_trees(trees)

    def refit_on_all_rows(self) -> None:
        """Refit the clients' curves and the categories' means, with the held-out rows too."""
        for _ in range(FINAL_REFITS):
            residuals, _ = self._linearise(np.ones_like(self._rows.is_held))
            self._solve_local(self._solve_local(residuals))

    def _outputs(self) -> Tensor:
        effects = np.stack([fit.values() for fit in self._fits])
        return widen(self._tree_values + effects, self._offsets)

    def _linearise(self, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals and precisions of the loss as it stands, and tell the effects."""
        residuals, precisions = approximate_loss(self._task, self._outputs(), self._rows.targets)
        precisions *= is_used
        for fit, own in zip(self._fits, precisions, strict=True):
            fit.set_precisions(own)
        return residuals, precisions

    def _solve_local(self, residuals: np.ndarray) -> np.ndarray:
        pairs = zip(self._fits, residuals, strict=True)
        return np.stack([fit.solve_local(own) for fit, own in pairs])

    def _draw_bag(self, precisions: np.ndarray, rng: np.random.Generator) -> _Draw:
        """Draw training rows, with chances in proportion to their precisions.

        LightGBM weighs all rows alike. On such a draw, that stands in for weighing them by their
        precisions, and little time goes on rows that are already beyond doubt.
        """
        rows = self._rows
        share = np.clip(BAG_SHARE * rows.total, *BAG_RANGE) / rows.total
        draws = rng.random(rows.total)[rows.positions]
        if not self._recipe.draws_by_precision:
            return _Draw(rows=np.flatnonzero((draws < share) & ~rows.is_held), scales=1.0)

        weights = precisions.mean(0)
        own_totals = np.array([weights.sum(), np.count_nonzero(weights)])
        total, count = self._world.aggregator.sum(TOTAL_PRECISION, own_totals)
        # In float32, so that the order of the ranks' sums cannot show.
        weight_of_certain = float(np.float32(total / max(count, 1))) / share or 1.0
        chances = np.minimum(weights / weight_of_certain, 1)
        is_drawn = draws < chances
        scales = np.divide(1 / weight_of_certain, chances, np.zeros_like(chances), where=is_drawn)
        return _Draw(rows=np.flatnonzero(is_drawn), scales=scales)

    def _fit_leaves(self, tree: Trees, residuals: np.ndarray, precisions: np.ndarray) -> np.ndarray:
        """Set a tree's leaves from all training rows, add it, and return the rows' values."""
        recipe = self._recipe
        leaves = find_leaves(tree, self._rows.bins.numpy())
        summed = (*(precisions * residuals), *precisions)
        own_sums = np.array([np.bincount(leaves, each, recipe.leaves) for each in summed], float)
        sums, weights = np.split(self._world.aggregator.sum(LEAF_SUMS, own_sums), 2)

        leaf_values = recipe.rate * sums / (weights + recipe.leaf_precision)
        tree.values[0] = torch.from_numpy(leaf_values.T)
        values = leaf_values.take(leaves, 1)
        self._tree_values += values
        return values
