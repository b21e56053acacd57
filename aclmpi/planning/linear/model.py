"""A hierarchical linear model, fitted by L-BFGS on gradients that are summed over the ranks.

Each group's weights have a Gaussian prior about the shared ones, and each client's about its
group's. Rank 0 runs the optimiser. Several fits, each holding out its own folds, go side by side.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aclmpi.data.partitioning.folds import Held
from aclmpi.distributed.world import World
from aclmpi.planning.statistics.summaries import sum_by
from aclmpi.tasks.task import Task

MAX_ITERATIONS = 100
# The precisions of the shared intercept, and of a group's about it: next to no opinion.
FREE_INTERCEPTS = (0.01, 0.1)


class Rows(NamedTuple):
    """Some of a rank's training examples, in order of client."""

    x: np.ndarray
    y: Tensor
    clients: np.ndarray
    folds: np.ndarray


class Priors(NamedTuple):
    """Precisions, in units of one example's loss."""

    shared: float  # of the shared slopes, and of a group's about them
    intercepts: float  # of a client's
    slopes: float = math.inf  # of a client's


class Weights(NamedTuple):
    """By level: everyone's, the groups', and the clients'. Each is (nodes, inputs, columns), with
    a column for each fit and output. Where clients have no slopes, that level is missing."""

    slopes: list[Tensor]
    intercepts: list[Tensor]


class _Tree:
    """Coordinates in which the loss and the priors curve about equally in every direction."""

    def __init__(
        self, parents: list[np.ndarray], priors: Sequence[float], curvature: np.ndarray
    ) -> None:
        self.levels: list[tuple[np.ndarray, float, Tensor]] = []
        for parent, prior in reversed(list(zip(parents, priors, strict=False))):
            self.levels.insert(0, (parent, prior, torch.from_numpy(curvature + prior)[..., None]))
            curvature = sum_by(parent, curvature * prior / (curvature + prior), parent.max() + 1)

    def moved(self, start: list[Tensor], steps: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The weights at each level, and their penalty."""
        change = above = torch.zeros_like(start[0])
        weights, penalty = [], above.sum()
        for (parent, prior, total), begun, step in zip(self.levels, start, steps, strict=True):
            change = change[parent] * (prior / total) + step / total.sqrt()
            weights.append(begun + change)
            penalty = penalty + prior / 2 * (weights[-1] - above[parent]).square().sum()
            above = weights[-1]
        return weights, penalty


class Linear:
    """Every method that returns weights or sums is collective."""

    def __init__(self, rows: Rows, label_counts: np.ndarray, task: Task, world: World) -> None:
        self.rows, self.task, self.world, self.count = rows, task, world, len(label_counts)
        self.sizes = world.sum(np.bincount(rows.clients, minlength=self.count))
        x, total = rows.x.astype(np.float64), self.sizes.sum()
        self.centre = world.sum(x.sum(0)) / total
        x -= self.centre
        covariance = world.sum(x.T @ x) / total
        variances, axes = world.on_root(lambda: np.linalg.eigh(covariance))
        order = np.arange(len(variances))[::-1][: max(1, np.count_nonzero(variances > 1e-8))]
        self.variances, self.axes = variances[order].clip(1e-8), axes[:, order]
        self.z = x @ self.axes
        self.base = task.offsets(label_counts.sum(0)).astype(np.float64)
        self.mine, starts = np.unique(rows.clients, return_index=True)
        self._spans = [slice(*pair) for pair in itertools.pairwise([*starts, len(x)])]
        self.curvature = self.by_client(self.curvatures(np.tile(self.base, (len(x), 1))))

    def by_client(self, values: np.ndarray) -> np.ndarray:
        return self.world.sum(sum_by(self.rows.clients, values, self.count))

    def curvatures(self, outputs: np.ndarray) -> np.ndarray:
        """Of each loss, in one direction of the outputs."""
        traces = self.task.curvatures(torch.from_numpy(outputs), self.rows.y).numpy()
        return traces / max(self.task.width - 1, 1)

    def losses(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From (rows, fits, width): each one's loss, and its gradient."""
        leaf = torch.from_numpy(outputs).requires_grad_()
        targets = self.rows.y.repeat_interleave(outputs.shape[1], 0)
        losses = self.task.losses(leaf.flatten(0, 1), targets)
        (gradients,) = torch.autograd.grad(losses.sum(), leaf)
        return losses.detach().numpy().reshape(outputs.shape[:2]), gradients.numpy()

    def outputs(self, weights: Weights, groups: np.ndarray) -> np.ndarray:
        """(rows, fits, width)."""
        leaves = self._leaves(weights, groups)
        return self._outputs(weights.slopes[-1].numpy(), weights.intercepts[-1].numpy(), leaves)

    def fit(
        self,
        groups: np.ndarray,
        priors: Priors,
        held: Sequence[Held] = ((),),
        start: Weights | None = None,
    ) -> Weights:
        from scipy.optimize import minimize

        parents = [np.zeros(1, np.int64), np.zeros(groups.max() + 1, np.int64), groups]
        depth, columns = 2 + math.isfinite(priors.slopes), len(held) * self.task.width

        def zeros(levels: list[np.ndarray], inputs: int) -> list[Tensor]:
            return [torch.zeros(len(p), inputs, columns, dtype=torch.float64) for p in levels]

        start = start or Weights(zeros(parents[:depth], len(self.variances)), zeros(parents, 1))
        leaves, sizes = self._leaves(start, groups), [p.numel() for level in start for p in level]
        curvature = np.bincount(leaves, self.curvature)[:, None] * self.variances
        trees = (
            _Tree(parents[:depth], [priors.shared, priors.shared, priors.slopes], curvature),
            _Tree(parents, [*FREE_INTERCEPTS, priors.intercepts], self.curvature[:, None]),
        )
        used = np.stack([~np.isin(self.rows.folds, folds) for folds in held], 1)

        def sums(slopes: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
            losses, pulls = self.losses(self._outputs(slopes, intercepts, leaves))
            pulls, total = (pulls * used[..., None]).reshape(-1, columns), np.zeros_like(slopes)
            for client, span in zip(self.mine, self._spans, strict=True):
                total[leaves[client]] += self.z[span].T @ pulls[span]
            own = sum_by(self.rows.clients, pulls, self.count).ravel()
            return self.world.sum(np.concatenate([total.ravel(), own, [(losses * used).sum()]]))

        def at(point: Tensor) -> tuple[Weights, Tensor]:
            parts = iter(point.split(sizes))
            (slopes, first), (intercepts, second) = (
                tree.moved(level, [next(parts).view_as(each) for each in level])
                for tree, level in zip(trees, start, strict=True)
            )
            return Weights(slopes, intercepts), first + second

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            weights, penalty = at(point := torch.from_numpy(values).requires_grad_())
            ends = [level[-1] for level in weights]
            found = sums(*self.world.broadcast([end.detach().numpy() for end in ends]))
            tangent = torch.cat([end.flatten() for end in ends]) @ torch.from_numpy(found[:-1])
            (gradient,) = torch.autograd.grad(tangent + penalty, point)
            return found[-1] + penalty.item(), gradient.numpy()

        if not self.world.is_root:
            while isinstance(message := self.world.broadcast(start), list):
                sums(*message)
            return message
        options = {"maxiter": MAX_ITERATIONS, "ftol": 3e-7, "gtol": 0.0}
        best = minimize(
            objective, np.zeros(sum(sizes)), jac=True, method="L-BFGS-B", options=options
        )
        return self.world.broadcast(at(torch.from_numpy(best.x))[0])

    def _leaves(self, weights: Weights, groups: np.ndarray) -> np.ndarray:
        """Each client's row in the last level of slopes."""
        return np.arange(self.count) if len(weights.slopes) == 3 else groups

    def _outputs(
        self, slopes: np.ndarray, intercepts: np.ndarray, leaves: np.ndarray
    ) -> np.ndarray:
        outputs = intercepts[self.rows.clients, 0]
        for client, span in zip(self.mine, self._spans, strict=True):
            outputs[span] += self.z[span] @ slopes[leaves[client]]
        width = self.task.width
        return outputs.reshape(len(outputs), slopes.shape[2] // width, width) + self.base
