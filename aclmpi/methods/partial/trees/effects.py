"""What is added to the trees, for one of the task's outputs: curves, and the means of categories.

There is a curve for everyone, one for each client, and a mean for each value of a coded column.
All have Gaussian priors about 0. Each is fitted to what the others leave of a quadratic loss, and
the priors' variances follow MacKay's fixed point of the marginal likelihood: a block's sum of
squares over its degrees of freedom. Variances are in units of the task's dispersion.
"""

from dataclasses import dataclass, replace

import numpy as np

from aclmpi.distributed.aggregator import Aggregator, Content, Label
from aclmpi.methods.partial.trees.batches import Batch
from aclmpi.methods.partial.trees.smoothing import Smoother, evaluate_curves

# The variances from which the search starts. A curve's terms share theirs equally.
START_SHARED = 10.0
START_INTERCEPT = 0.3
START_CURVE = 0.3
START_MEAN = 0.1
VARIANCE_RANGE = (1e-9, 1e4)
# Added to a block's degrees of freedom, so that one with little evidence for it dies out.
DOUBT = 0.5

CURVE_SUMS = Label("sums of products of the terms of clients' curves", Content.STATISTIC)
CATEGORY_SUMS = Label("the residuals and weights of each category", Content.STATISTIC)
OWN_SQUARES = Label("the squares of clients' own weights, summed", Content.MODEL)


@dataclass(frozen=True, kw_only=True)
class Effects:
    """The weights for one output, and their priors' variances."""

    shared: np.ndarray  # (terms,)
    own: np.ndarray  # (clients, terms); 0 for the clients of other ranks
    means: np.ndarray  # the values of all coded columns, one column after another
    shared_variances: np.ndarray  # (terms,)
    own_variances: np.ndarray  # (terms,)
    mean_variances: np.ndarray  # (coded columns,)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A rank's rows, as the effects see them."""

    row_count: int
    client_count: int  # of all ranks
    batches: list[Batch]
    shared_blocks: np.ndarray  # for each term, the block whose shared weights have one variance
    own_blocks: np.ndarray
    codes: np.ndarray  # (coded columns, rows): places in `Effects.means`
    column_of_code: np.ndarray
    has_mean: np.ndarray  # for each code, whether its mean may be other than 0


def start_effects(layout: Layout) -> Effects:
    """Return weights of 0, with the variances from which the search starts."""
    width = len(layout.own_blocks)
    shared_variances = np.full(width, START_SHARED / width)
    shared_variances[0] = START_SHARED
    own_variances = np.full(width, START_CURVE / width)
    own_variances[0] = START_INTERCEPT
    return Effects(
        shared=np.zeros(width),
        own=np.zeros((layout.client_count, width)),
        means=np.zeros(len(layout.column_of_code)),
        shared_variances=shared_variances,
        own_variances=own_variances,
        mean_variances=np.full(len(layout.codes), START_MEAN),
    )


class EffectsFit:
    """Refits the effects of one output, as its residuals change. Every rank makes every call.

    A residual is what the whole model still lacks of a row's target. Each `solve_` method takes
    the residuals, and returns them as its refit leaves them.
    """

    def __init__(self, layout: Layout, effects: Effects, aggregator: Aggregator) -> None:
        self._layout = layout
        self._aggregator = aggregator
        self._effects = effects
        self._shared_values = evaluate_curves(layout.batches, effects.shared, layout.row_count)
        self._own_values = evaluate_curves(layout.batches, effects.own, layout.row_count)
        self._latest_smoother: Smoother | None = None
        # What the clients' curves left at their last refit, until their weights follow from that.
        self._unread_residuals: np.ndarray | None = None

    def values(self) -> np.ndarray:
        """Return the sum of all effects for each row."""
        of_categories = self._effects.means[self._layout.codes].sum(0)
        return self._shared_values + self._own_values + of_categories

    def effects(self) -> Effects:
        """Return the weights as they stand."""
        if self._unread_residuals is not None:
            own = self._smoother.weights(self._unread_residuals, self._layout.client_count)
            self._effects = replace(self._effects, own=own)
            self._unread_residuals = None
        return self._effects

    def set_precisions(self, precisions: np.ndarray) -> None:
        """Weigh the rows thus in the refits to come. A row with 0 is left out."""
        variances = self.effects().own_variances
        latest = self._latest_smoother
        if latest and latest.variances is variances and (latest.precisions == precisions).all():
            return
        batches = self._layout.batches
        self._latest_smoother = Smoother(batches, precisions, variances, earlier=latest)

    @property
    def _smoother(self) -> Smoother:
        assert self._latest_smoother
        return self._latest_smoother

    def solve_local(self, residuals: np.ndarray) -> np.ndarray:
        """Refit the clients' curves, and then the means of each coded column."""
        targets = residuals + self._own_values
        self._own_values = self._smoother.fit(targets)
        residuals = targets - self._own_values
        self._unread_residuals = residuals
        for column in range(len(self._layout.codes)):
            residuals = self._solve_means(column, residuals)
        return residuals

    def solve_all(self, residuals: np.ndarray) -> tuple[np.ndarray, "Freedom"]:
        """Refit the shared curve too, and also return the effects' degrees of freedom.

        The clients' curves are integrated out of that fit. By turns, the two would take long to
        settle what belongs to which.
        """
        layout = self._layout
        targets = residuals + self._shared_values + self._own_values
        own_scores = self._smoother.total_scores(targets - self._smoother.fit(targets))
        scores = self._aggregator.sum(CURVE_SUMS, own_scores)
        without_own, with_own = self._aggregator.sum(CURVE_SUMS, self._smoother.information())

        information = without_own + with_own
        covariance = np.linalg.inv(information + np.diag(1 / self._effects.shared_variances))
        self._effects = replace(self._effects, shared=covariance @ scores)
        self._shared_values = evaluate_curves(layout.batches, self._effects.shared, len(targets))
        freedom = Freedom(
            shared=(covariance * information).sum(1),
            own=self._effects.own_variances * np.diag(with_own),
            means=self._freedom_of_means(),
        )
        return self.solve_local(targets - self._shared_values - self._own_values), freedom

    def update_variances(
        self, freedom: "Freedom", dispersion: float, *, least_own: float = 0
    ) -> None:
        """Take one step towards the variances under which the rows are likeliest.

        A variance of the clients' weights that falls below `least_own` becomes 0.
        """
        effects = self.effects()
        layout = self._layout

        def by_block(blocks: np.ndarray, squares: np.ndarray, degrees: np.ndarray) -> np.ndarray:
            variances = np.bincount(blocks, squares) / (np.bincount(blocks, degrees) + DOUBT)
            return np.clip(variances / dispersion, *VARIANCE_RANGE)

        shared = by_block(layout.shared_blocks, effects.shared**2, freedom.shared)
        shared[0] = START_SHARED  # everyone's level is never in doubt
        own_squares = self._aggregator.sum(OWN_SQUARES, np.square(effects.own).sum(0))
        own = by_block(layout.own_blocks, own_squares, freedom.own)
        own[own < least_own] = 0
        self._effects = replace(
            effects,
            shared_variances=shared[layout.shared_blocks],
            own_variances=own[layout.own_blocks],
            mean_variances=by_block(layout.column_of_code, effects.means**2, freedom.means),
        )

    def _solve_means(self, column: int, residuals: np.ndarray) -> np.ndarray:
        layout = self._layout
        codes = layout.codes[column]
        precisions = self._smoother.precisions
        targets = residuals + self._effects.means[codes]
        sums, weights = self._sum_by_code(codes, precisions * targets, precisions)
        shrunken = layout.has_mean * sums / (weights + 1 / self._effects.mean_variances[column])
        means = np.where(layout.column_of_code == column, shrunken, self._effects.means)
        self._effects = replace(self._effects, means=means)
        return targets - means[codes]

    def _freedom_of_means(self) -> np.ndarray:
        """Return each mean's degrees of freedom.

        To one column, what is not known of the others' means is noise, so a row tells it less.
        """
        layout = self._layout
        precisions = self._smoother.precisions
        variances = self._effects.mean_variances[layout.column_of_code] * layout.has_mean
        doubts = []
        for codes in layout.codes:
            (weights,) = self._sum_by_code(codes, precisions)
            of_other_rows = weights[codes] - precisions
            doubts.append(variances[codes] / (1 + variances[codes] * of_other_rows))

        evidence = np.zeros_like(variances)
        for codes, doubt in zip(layout.codes, doubts, strict=True):
            noise = sum(doubts) - doubt
            (weights,) = self._sum_by_code(codes, precisions / (1 + precisions * noise))
            evidence += variances * weights
        return evidence / (1 + evidence)

    def _sum_by_code(self, codes: np.ndarray, *values: np.ndarray) -> np.ndarray:
        code_count = len(self._layout.column_of_code)
        sums = np.array([np.bincount(codes, each, code_count) for each in values], np.float64)
        return self._aggregator.sum(CATEGORY_SUMS, sums * self._layout.has_mean)


@dataclass(frozen=True, kw_only=True)
class Freedom:
    """The degrees of freedom that each term and each category's mean takes, over all clients."""

    shared: np.ndarray
    own: np.ndarray
    means: np.ndarray

    @property
    def total(self) -> float:
        return float(self.shared.sum() + self.own.sum() + self.means.sum())
