"""Which way each client pulls one linear model of all: a summary that exists for any loss."""

from typing import NamedTuple

import numpy as np

from aclmpi.planning.linear.model import Linear, Priors

# The pulls have this many numbers at most, along the inputs' main axes.
MAX_NUMBERS, MAX_AXES = 1024, 128
# Axes with less variance than this, in standardised units, are not stretched in full.
RIDGE = 0.01
PRIOR = 3.0
RIGID = 1e9


class ClientScores(NamedTuple):
    """In coordinates where the length of some weights is the spread of the outputs they give."""

    steps: np.ndarray  # (clients, numbers): the Newton step of each client's loss
    noise: np.ndarray  # (clients,): the expected squared length of its sampling error
    shared: np.ndarray  # the model's weights
    freedom: int  # the dimensions over which that error spreads


def priors(own_intercepts: bool) -> Priors:
    return Priors(PRIOR, 0.1 if own_intercepts else RIGID)


def client_scores(linear: Linear, own_intercepts: bool) -> ClientScores:
    """Collective. Where clients have no intercepts of their own, they pull on that too."""
    rows, width, everyone = linear.rows, linear.task.width, np.zeros(linear.count, np.int64)
    weights = linear.fit(everyone, priors(own_intercepts))
    outputs = linear.outputs(weights, everyone)
    errors = linear.losses(outputs)[1][:, 0]
    axes = min(MAX_AXES, max(8, MAX_NUMBERS // width))
    spread = np.sqrt(linear.variances[:axes] + RIDGE * linear.variances.mean())
    z, shared = linear.z[:, :axes] / spread, weights.slopes[-1][0, :axes].numpy() * spread[:, None]
    if own_intercepts:
        z -= (linear.by_client(z) / linear.sizes[:, None])[rows.clients]
    else:
        z, shared = np.column_stack([z, np.ones(len(z))]), np.vstack([shared, np.zeros(width)])
    # A client without events has next to no curvature, and must not seem to pull hard.
    curvature = np.maximum(linear.by_client(linear.curvatures(outputs[:, 0])), linear.curvature / 4)
    curvature = curvature.clip(1e-6)
    gradients = np.stack([linear.by_client(z * errors[:, [k]]) for k in range(width)], 2)
    squares = linear.by_client(np.square(z).sum(1) * np.square(errors).sum(1))
    noise = np.maximum(squares / curvature, squares.sum() / curvature.sum()) / curvature
    steps = -gradients.reshape(linear.count, -1) / curvature[:, None]
    return ClientScores(steps, noise.clip(1e-12), shared.ravel(), z.shape[1] * max(width - 1, 1))


def gradient_divergence(found: ClientScores, clients: np.ndarray) -> np.ndarray:
    """Those clients' rows: half the distance between two steps, less what noise explains."""
    from scipy.spatial.distance import cdist

    squares = cdist(found.steps[clients], found.steps, "sqeuclidean")
    squares -= found.noise[clients, None] + found.noise
    return (np.sqrt(squares.clip(0)) / 2).clip(max=1).astype(np.float32)
