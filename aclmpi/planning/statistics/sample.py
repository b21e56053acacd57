"""The sample of each client's training examples from which its summaries are made."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from aclmpi.data.federation import Federation
from aclmpi.distributed.aggregator import Aggregator, Content, Label
from aclmpi.errors import InputError
from aclmpi.planning.statistics.proxy import FOLDS
from aclmpi.planning.statistics.summaries import FourierMap, fourier_map
from aclmpi.seeding import stream

# The sample has about this many examples over all clients, within these limits for each client.
SAMPLE_TOTAL = 40_000
MIN_EACH = 50
MAX_EACH = 2000

VECTOR_WIDTH = Label("the length of an example's vector", Content.PUBLIC)
VECTOR_MOMENTS = Label("the sample's size, and sums of its vectors and squares", Content.STATISTIC)


@dataclass(frozen=True, kw_only=True)
class SampledRows:
    """The training examples of one rank that are in the sample, in order of client."""

    places: np.ndarray  # in `Federation.train`
    clients: np.ndarray
    folds: np.ndarray  # for the proxy's cross-validation


def sample_rows(federation: Federation, seed: int) -> SampledRows:
    """Return a random part of each of this rank's clients, dealt to folds by stratum or subject.

    A client with fewer than `min_count` examples gives none.
    """
    if federation.sizes.max() < federation.min_count:
        raise InputError(
            f"No client has the {federation.min_count} training examples that "
            "disclosure.min_count asks of a summary. Lower it, or use the method centralized."
        )
    limit = int(np.clip(SAMPLE_TOTAL // len(federation.sizes), MIN_EACH, MAX_EACH))
    limit = max(limit, federation.min_count)
    places = []
    folds = []
    for slot, client in enumerate(federation.mine):
        rng = stream(seed, "sample", client)
        _, targets = federation.train.of(slot)
        strata = federation.encoding.task.strata(targets)
        chosen = rng.permutation(len(strata))[:limit]
        if len(chosen) < federation.min_count:
            chosen = chosen[:0]
        chosen = chosen[np.argsort(strata[chosen], kind="stable")]
        places.append(federation.train.starts[slot] + chosen)

        split_keys = federation.split_keys[slot]
        if split_keys is None:
            turns = np.arange(len(chosen)) + rng.integers(FOLDS)
        else:  # a subject's examples share a key, and so a fold
            turns = (split_keys[chosen] * 2**40).astype(int)
        folds.append(turns % FOLDS)

    nothing = np.zeros(0, np.int64)  # for a rank without clients
    return SampledRows(
        places=np.concatenate([nothing, *places]),
        clients=np.repeat(federation.mine, [len(of_client) for of_client in places]),
        folds=np.concatenate([nothing, *folds]),
    )


def fit_fourier_map(blocks: Iterable[np.ndarray], aggregator: Aggregator, seed: int) -> FourierMap:
    """Return random features whose bandwidth suits the vectors of all ranks.

    `blocks` yields this rank's vectors, some rows at a time. Every rank must call it.
    """
    count = 0
    width = 0
    sums = np.zeros(1)
    squares = 0.0
    for block in blocks:
        count += len(block)
        width = block.shape[1]
        sums = sums + block.sum(0, dtype=np.float64)
        squares += float(np.einsum("nd,nd->", block, block, dtype=np.float64))

    # A rank without clients has yet to learn the width.
    width = int(aggregator.max(VECTOR_WIDTH, np.array([width]))[0])
    own_moments = np.concatenate([[count, squares], np.broadcast_to(sums, width)])
    total_count, total_squares, *total_sums = aggregator.sum(VECTOR_MOMENTS, own_moments)
    mean = np.array(total_sums) / total_count
    variance = total_squares / total_count - np.square(mean).sum()
    # In float32, so that the order of the ranks' sums cannot show.
    rounded_variance = float(np.float32(max(variance, 0)))
    return fourier_map(width, rounded_variance, stream(seed, "fourier features"))
