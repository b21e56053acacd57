"""The one fitter: the posterior mode of weights with Gaussian priors, found by L-BFGS.

It minimises  loss(w) + Σ precision / 2 · |w_node − w_parent|²  over trees of weights. The loss is
the caller's, and sees only the leaves, so this module knows nothing of rows, tasks or ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.planning.statistics.summaries import sum_by

# One tree's weights: for each level from the top down, float64 of shape (nodes, inputs, columns).
Levels = list[Tensor]

# Takes the leaves of each tree. Returns the loss, and its gradient in those leaves as one vector.
Loss = Callable[[list[np.ndarray]], tuple[float, np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class StopRule:
    """When L-BFGS stops. The default tolerances are SciPy's."""

    max_iterations: int
    relative_fall: float = 1e7 * float(np.finfo(float).eps)  # of the objective, in one iteration
    largest_gradient: float = 1e-5


# For the few parameters of one client, whose loss may take a pass through a network.
FEW_PARAMETERS = StopRule(max_iterations=40)


@dataclass(frozen=True)
class _Level:
    parents: np.ndarray  # for each node, its parent's number in the level above
    precision: float  # of a node's weights about its parent's
    stiffness: Tensor  # the objective's curvature in a node's weights, if its children follow it
    following: Tensor  # the share of its parent's move that a node makes too


class PriorTree:
    """Gaussian priors by which each node's weights lie about its parent's, and the top's about 0.

    The tree also preconditions the fit. L-BFGS moves in coordinates in which the objective curves
    about equally in every direction, however the priors and the nodes' amounts of data differ.
    """

    def __init__(
        self,
        parents: Sequence[np.ndarray],
        precisions: Sequence[float],
        curvature: np.ndarray,
        *,
        tied_leaves: np.ndarray | None = None,
    ) -> None:
        """`parents` and `precisions` have an entry for each level, from the top down.

        `curvature` (leaves, inputs) estimates the loss's second derivative in each leaf weight.
        A poor estimate slows the fit, and does not move the mode.

        `tied_leaves` marks leaves that have exactly their parent's weights, given that they start
        with those.
        """
        self._levels: list[_Level] = []
        for level_parents, precision in zip(parents[::-1], precisions[::-1], strict=True):
            stiffness = torch.from_numpy(curvature + precision)[..., None]
            following = precision / stiffness
            # A parent feels a child's data through the prior, as through two springs in series.
            felt_by_parent = curvature * precision / (curvature + precision)
            is_last_level = not self._levels
            if is_last_level and tied_leaves is not None:  # the limits at an infinite precision
                stiffness[tied_leaves] = np.inf
                following[tied_leaves] = 1
                felt_by_parent[tied_leaves] = curvature[tied_leaves]
            self._levels.insert(0, _Level(level_parents, precision, stiffness, following))
            curvature = sum_by(level_parents, felt_by_parent, level_parents.max() + 1)

    def zeros(self, columns: int) -> Levels:
        """Return the weights at the priors' mean."""
        return [
            torch.zeros(*level.stiffness.shape[:-1], columns, dtype=torch.float64)
            for level in self._levels
        ]

    def weights_after(self, start: Levels, steps: Levels) -> tuple[Levels, Tensor]:
        """Return the weights that preconditioned `steps` lead to from `start`, and their penalty.

        A node moves by its own step, and follows its parent as far as its data lets it.
        """
        change = torch.zeros_like(start[0])
        above = torch.zeros_like(start[0])
        penalty = above.sum()
        weights = []
        for level, level_start, step in zip(self._levels, start, steps, strict=True):
            inherited = change[level.parents] * level.following
            change = inherited + step / level.stiffness.sqrt()
            level_weights = level_start + change
            departures = level_weights - above[level.parents]
            penalty = penalty + level.precision / 2 * departures.square().sum()
            weights.append(level_weights)
            above = level_weights
        return weights, penalty


def posterior_mode(
    loss: Loss, trees: Sequence[PriorTree], starts: Sequence[Levels], stop: StopRule
) -> list[Levels]:
    """Return each tree's weights at the minimum of `loss` plus the priors' penalties."""
    size = sum(level.numel() for start in starts for level in start)
    objective = partial(_tree_objective, loss=loss, trees=trees, starts=starts)
    weights, _ = _weights_at(torch.from_numpy(_minimise(objective, size, stop)), trees, starts)
    return weights


def _minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int, stop: StopRule
) -> np.ndarray:
    """Return the point that L-BFGS reaches from 0. `objective` gives a value and its gradient."""
    from scipy.optimize import minimize

    options = {
        "maxiter": stop.max_iterations,
        "ftol": stop.relative_fall,
        "gtol": stop.largest_gradient,
    }
    return minimize(objective, np.zeros(size), jac=True, method="L-BFGS-B", options=options).x


def _tree_objective(
    coordinates: np.ndarray, *, loss: Loss, trees: Sequence[PriorTree], starts: Sequence[Levels]
) -> tuple[float, np.ndarray]:
    """Return the penalised loss at these preconditioned coordinates, and its gradient in them."""
    point = torch.from_numpy(coordinates).requires_grad_()
    weights, penalty = _weights_at(point, trees, starts)
    leaves = [levels[-1] for levels in weights]
    value, leaf_gradient = loss([leaf.detach().numpy() for leaf in leaves])

    # The loss's tangent has its gradient, so autograd can carry that back to the coordinates.
    flat_leaves = torch.cat([leaf.flatten() for leaf in leaves])
    tangent = flat_leaves @ torch.from_numpy(leaf_gradient)
    (gradient,) = torch.autograd.grad(tangent + penalty, point)
    return value + penalty.item(), gradient.numpy()


def _weights_at(
    point: Tensor, trees: Sequence[PriorTree], starts: Sequence[Levels]
) -> tuple[list[Levels], Tensor]:
    """Return each tree's weights at one vector of coordinates, and the sum of their penalties."""
    sizes = [level.numel() for start in starts for level in start]
    pieces = iter(point.split(sizes))
    weights = []
    penalty = torch.zeros((), dtype=torch.float64)
    for tree, start in zip(trees, starts, strict=True):
        steps = [next(pieces).view_as(level) for level in start]
        tree_weights, tree_penalty = tree.weights_after(start, steps)
        weights.append(tree_weights)
        penalty = penalty + tree_penalty
    return weights, penalty


def fit_parameters(
    losses: Callable[[], Tensor], prior_precision: Mapping[nn.Parameter, float]
) -> None:
    """Set some parameters of a module to their posterior mode, under priors about 0.

    `losses` returns each example's loss at the parameters' current values. This is the case
    of a tree with one level, and a curvature of 1. It is written out, since a new client needs
    thousands of small steps, to which a tree's autograd would add a quarter.
    """
    parameters = list(prior_precision)
    sizes = [parameter.numel() for parameter in parameters]
    precisions = np.repeat(list(prior_precision.values()), sizes)
    units = (1 + precisions) ** -0.5  # of the preconditioned coordinates

    def objective(coordinates: np.ndarray) -> tuple[float, np.ndarray]:
        weights = coordinates * units
        _assign(parameters, weights)
        loss = losses().double().sum()
        gradients = torch.autograd.grad(loss, parameters)
        loss_gradient = torch.cat([gradient.flatten() for gradient in gradients]).numpy()
        penalty = precisions @ weights**2 / 2
        return loss.item() + penalty, (loss_gradient + precisions * weights) * units

    _assign(parameters, _minimise(objective, sum(sizes), FEW_PARAMETERS) * units)


def _assign(parameters: Sequence[nn.Parameter], weights: np.ndarray) -> None:
    """Copy one flat vector into the parameters."""
    pieces = torch.from_numpy(weights).split([parameter.numel() for parameter in parameters])
    for parameter, piece in zip(parameters, pieces, strict=True):
        parameter.data.copy_(piece.view_as(parameter))
