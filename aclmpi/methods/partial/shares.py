"""Each predictor's share of the blend, from its outputs for rows that it did not train on."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aclmpi.distributed.aggregator import Aggregator, Content, Label
from aclmpi.tasks.task import Task

# Shares are tried in multiples of one over this.
GRID_STEPS = 10

HELD_OUT_ROWS = Label("the number of rows on which members are compared", Content.SIZES)
HELD_OUT_LOSSES = Label("the held-out loss of each mix of the members", Content.STATISTIC)
SHARES = Label("the members' shares in the blend", Content.MODEL)


@dataclass(frozen=True, kw_only=True)
class Shares:
    """The shares that were chosen, and how well they do."""

    values: np.ndarray  # one for each predictor; they sum to 1
    dispersion: float  # the loss that one unit of log likelihood amounts to
    predictor_losses: list[float]  # the mean held-out loss of each predictor alone
    blend_loss: float


def choose_shares(outputs: Tensor, targets: Tensor, task: Task, aggregator: Aggregator) -> Shares:
    """Return the shares' posterior mean under a flat prior. It stays even where few rows speak.

    `outputs` is (this rank's rows, width, predictors). Every rank must call it.
    """
    predictor_count = outputs.shape[2]
    grid = simplex_grid(predictor_count)
    losses = aggregator.sum(HELD_OUT_LOSSES, _total_losses(grid, outputs, targets, task))
    row_count = max(aggregator.sum(HELD_OUT_ROWS, np.array([len(outputs)]))[0], 1)

    dispersion = max(task.dispersion(losses.min() / row_count), 1e-9)
    likelihoods = np.exp((losses.min() - losses) / dispersion)
    shares = aggregator.broadcast(SHARES, likelihoods @ grid / likelihoods.sum())

    reported = np.vstack([np.eye(predictor_count), shares])
    totals = aggregator.sum(HELD_OUT_LOSSES, _total_losses(reported, outputs, targets, task))
    *predictor_losses, blend_loss = (totals / row_count).tolist()
    return Shares(
        values=shares,
        dispersion=dispersion,
        predictor_losses=predictor_losses,
        blend_loss=blend_loss,
    )


def simplex_grid(count: int) -> np.ndarray:
    """Return a row for each way to divide 1 into `count` multiples of 1 / GRID_STEPS."""
    steps = np.array(list(itertools.product(range(GRID_STEPS + 1), repeat=count)))
    return steps[steps.sum(1) == GRID_STEPS] / GRID_STEPS


def _total_losses(mixes: np.ndarray, outputs: Tensor, targets: Tensor, task: Task) -> np.ndarray:
    """Return the summed loss of this rank's rows under each row of shares in `mixes`."""
    totals = (task.losses(outputs @ mix, targets).sum() for mix in torch.from_numpy(mixes))
    return np.fromiter(totals, np.float64)
