"""A hierarchical linear model on one rank's rows: its outputs, losses and gradients.

A row of client c, in group g, has the output

    offsets + intercepts[c] + z · slopes[c or g],    with z = (x − centre) · axes.

Several fits go side by side: a weight has a column for each fit and each output of the task.
Nothing here talks to another rank.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aclmpi.planning.linear.fitter import Levels
from aclmpi.planning.statistics.summaries import sum_by
from aclmpi.tasks.task import Task

# The places of the levels in a tree of weights. Level 0 has what all clients share.
GROUP_LEVEL = 1
CLIENT_LEVEL = 2
# The inputs are taken to be constant along an axis with no more variance than this.
MIN_VARIANCE = 1e-8


@dataclass(frozen=True)
class Rows:
    """Some of a rank's training examples, in order of client."""

    x: np.ndarray
    y: Tensor
    clients: np.ndarray
    folds: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Priors:
    """The precisions of the Gaussian priors, in units of one example's loss."""

    shared: float  # of the shared slopes, and of a group's about them
    intercepts: float  # of a client's intercepts about its group's
    slopes: float = math.inf  # of a client's slopes about its group's; if infinite, it has none


@dataclass(frozen=True)
class Weights:
    """The weights of everyone, of each group and of each client, in that order.

    Each level is (nodes, inputs, columns), and has whole weights, not departures from the level
    above. Intercepts have one input. Where clients have no slopes, that level is missing.
    """

    slopes: Levels
    intercepts: Levels

    @property
    def has_client_slopes(self) -> bool:
        return len(self.slopes) > CLIENT_LEVEL

    def slope_nodes(self, groups: np.ndarray) -> np.ndarray:
        """Return each client's node in the last level of slopes: its own, or its group's."""
        return np.arange(len(groups)) if self.has_client_slopes else groups


@dataclass(frozen=True, kw_only=True)
class Basis:
    """The principal axes of all clients' inputs, along which slopes are uncorrelated."""

    centre: np.ndarray  # (inputs,)
    axes: np.ndarray  # (inputs, axes)
    variances: np.ndarray  # (axes,), descending


@dataclass(frozen=True, kw_only=True)
class WeightUsage:
    """Which weights each row's gradient counts towards."""

    slope_nodes: np.ndarray  # for each client, a node in the last level of slopes
    intercept_nodes: np.ndarray  # and one in the last level of intercepts
    trains_on: np.ndarray  # (rows, fits): whether a fit uses a row


def principal_axes(centre: np.ndarray, covariance: np.ndarray) -> Basis:
    """Return the axes along which the inputs vary, and at least one."""
    variances, axes = np.linalg.eigh(covariance)
    count = max(1, int(np.count_nonzero(variances > MIN_VARIANCE)))
    largest_first = np.arange(len(variances))[::-1][:count]
    return Basis(
        centre=centre,
        axes=axes[:, largest_first],
        variances=variances[largest_first].clip(MIN_VARIANCE),
    )


class Design:
    """One rank's rows in a basis, with the task whose loss the model minimises."""

    def __init__(self, rows: Rows, basis: Basis, task: Task, label_counts: np.ndarray) -> None:
        """`label_counts` is (clients, strata), and covers the clients of all ranks."""
        self.rows = rows
        self.basis = basis
        self.task = task
        self.client_count = len(label_counts)
        self.offsets = task.offsets(label_counts.sum(0)).astype(np.float64)

        centred = rows.x.astype(np.float64)
        centred -= basis.centre
        self.z = centred @ basis.axes

        clients, starts = np.unique(rows.clients, return_index=True)
        spans = itertools.starmap(slice, itertools.pairwise([*starts, len(rows.x)]))
        self._span_of_client = dict(zip(clients.tolist(), spans, strict=True))

    def outputs(self, weights: Weights, groups: np.ndarray) -> np.ndarray:
        """Return the outputs (rows, fits, width), if the clients are in these `groups`."""
        slopes = weights.slopes[-1].numpy()
        intercepts = weights.intercepts[-1].numpy()
        return self._outputs(slopes, intercepts, weights.slope_nodes(groups))

    def losses_and_gradients(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the losses (rows, fits) of these outputs, and their gradients in the outputs."""
        row_count, fit_count, _ = outputs.shape
        variable = torch.from_numpy(outputs).requires_grad_()
        targets = self.rows.y.repeat_interleave(fit_count, 0)
        losses = self.task.losses(variable.flatten(0, 1), targets)
        (gradients,) = torch.autograd.grad(losses.sum(), variable)
        return losses.detach().numpy().reshape(row_count, fit_count), gradients.numpy()

    def curvatures(self, outputs: np.ndarray) -> np.ndarray:
        """Return each loss's second derivative in one direction of its `outputs` (rows, width)."""
        traces = self.task.curvatures(torch.from_numpy(outputs), self.rows.y).numpy()
        return traces / free_outputs(self.task)

    def gradient_and_loss(
        self, slopes: np.ndarray, intercepts: np.ndarray, usage: WeightUsage
    ) -> np.ndarray:
        """Return one vector: the loss's gradient in `slopes`, in `intercepts`, and the loss.

        The weights are those of the last levels. The vectors of disjoint rows add up to that of
        their union.
        """
        nodes = usage.slope_nodes
        used = usage.trains_on
        losses, gradients = self.losses_and_gradients(self._outputs(slopes, intercepts, nodes))
        gradients = (gradients * used[..., None]).reshape(-1, slopes.shape[2])

        slope_gradient = np.zeros_like(slopes)
        for client, span in self._span_of_client.items():
            slope_gradient[nodes[client]] += self.z[span].T @ gradients[span]
        node_of_row = usage.intercept_nodes[self.rows.clients]
        intercept_gradient = sum_by(node_of_row, gradients, self.client_count)
        loss = (losses * used).sum()
        return np.concatenate([slope_gradient.ravel(), intercept_gradient.ravel(), [loss]])

    def _outputs(self, slopes: np.ndarray, intercepts: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        outputs = intercepts[self.rows.clients, 0]
        for client, span in self._span_of_client.items():
            outputs[span] += self.z[span] @ slopes[nodes[client]]
        fit_count = slopes.shape[2] // self.task.width
        return outputs.reshape(len(outputs), fit_count, self.task.width) + self.offsets


def free_outputs(task: Task) -> int:
    """Return how many outputs the loss depends on. Of several, it ignores their common level."""
    return max(task.width - 1, 1)
