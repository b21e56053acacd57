"""The linear part of partial pooling, with its priors chosen by cross-validation."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from aclmpi.methods.partial.members import HELD
from aclmpi.models.state import State
from aclmpi.models.table import FOLDS
from aclmpi.planning.linear.design import Priors, Weights
from aclmpi.planning.linear.model import LinearModel

# Above so many slopes of all clients together, a client has only its own intercepts.
MAX_OWN_SLOPES = 2**17
START = Priors(shared=10.0, intercepts=3.0, slopes=100.0)
FACTOR, MAX_MOVES, MIN_GAIN = 3.0, 6, 1e-4


class Fitted(NamedTuple):
    state: State  # of a `Hierarchy`, from all rows
    priors: Priors
    unseen: np.ndarray  # each row's output, from the fit that held it out


class _Trial(NamedTuple):
    loss: float
    priors: Priors
    weights: Weights
    unseen: np.ndarray


def fitted_hierarchy(linear: LinearModel, groups: np.ndarray) -> Fitted:
    """Collective. Each prior in turn moves by a factor for as long as that pays."""
    rows, width = linear.design.rows, linear.design.task.width
    held = rows.folds < 2 * FOLDS

    def tried(priors: Priors, start: Weights | None) -> _Trial:
        weights = linear.fit(groups, priors, held=HELD[:FOLDS], start=start)
        unseen = linear.design.outputs(weights, groups)[np.arange(len(held)), rows.folds % FOLDS]
        loss = linear.world.sum(
            linear.design.losses_and_gradients(unseen[:, None])[0][held].sum(0)
        )[0]
        return _Trial(linear.world.broadcast(float(loss)), priors, weights, unseen)

    own_slopes = len(groups) * len(linear.design.basis.centre) * width <= MAX_OWN_SLOPES
    best = tried(START if own_slopes else replace(START, slopes=math.inf), None)
    for name in ("slopes", "shared", "intercepts")[not own_slopes :]:
        first = best
        for factor in (FACTOR, 1 / FACTOR):
            for _ in range(MAX_MOVES):
                priors = replace(best.priors, **{name: getattr(best.priors, name) * factor})
                trial = tried(priors, best.weights)
                # The loss of survival has a constant in it, so its size says nothing.
                scale = min(abs(best.loss), linear.curvature.sum())
                if trial.loss > best.loss - MIN_GAIN * scale:
                    break
                best = trial
            if best is not first:
                break
    means = (
        [w.unflatten(2, (FOLDS, width)).mean(2) for w in level]
        for level in vars(best.weights).values()
    )
    slopes, intercepts = vars(linear.fit(groups, best.priors, start=Weights(*means))).values()
    slopes = [torch.from_numpy(linear.design.basis.axes) @ level for level in slopes]
    state = {
        "group_slopes": slopes[1],
        "group_intercepts": intercepts[1][:, 0] + torch.from_numpy(linear.design.offsets),
        "own_slopes": slopes[2] - slopes[1][groups] if own_slopes else slopes[1][:, :0][groups],
        "own_intercepts": (intercepts[2] - intercepts[1][groups])[:, 0],
        "centre": torch.from_numpy(linear.design.basis.centre),
    }
    return Fitted(state, best.priors, best.unseen)
