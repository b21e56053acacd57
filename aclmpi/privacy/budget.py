"""Dividing the budget among a run's releases, from the config and the noisy sizes alone."""

import math
from dataclasses import dataclass

import numpy as np

from aclmpi.config import Config
from aclmpi.config.schema import PrivacyConfig
from aclmpi.data.features.encoding import Encoding
from aclmpi.privacy.accounting import Release

# The releases' names in the ledger.
SIZES = "sizes"
TOTAL_SIZE = "total size"
MEANS = "means"
SPREADS = "spreads"
COUNTS = "label counts"
SUMMARIES = "summaries"
SCORES = "scores"
SCORES_BY_CLIENT = "scores by client"

# The sizes come first, with this portion of the budget. The shares below are of the rest.
SIZES_PORTION = 0.02
SCALING_SHARES = {MEANS: 0.04, SPREADS: 0.03}
# For a method's label prior or divergence; and where they only go with the summaries.
COUNTS_SHARE = 0.1
MINOR_COUNTS_SHARE = 0.03
SUMMARIES_SHARES = (0.05, 0.25)
# `auto` does without summaries that would need more than this many budgets to show a conflict.
MAX_SUMMARIES_NEED = 2
# Where whole clients are protected, their test rows have no budget of their own.
CLIENT_SCORES_SHARE = 0.08
# These two are of one method's part.
INTERCEPTS_SHARE = 0.2
ERRORS_SHARE = 0.03

SUMMARY_WIDTH = 48
# The squared distance between two clients' means of a class that is worth telling apart.
CONFLICT = 0.3
MIN_STEPS = 15
MAX_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class Uses:
    """What a run's methods ask for, beside their training."""

    counts: bool
    divergence: bool  # from summaries, whatever their noise
    conflicts: bool  # from summaries, if those can show any
    intercepts: list[str]  # the methods that give each client its own


def gradients_of(method: str) -> str:
    """Return the name of the release that trains a method."""
    return f"{method}: gradients"


def intercepts_of(method: str) -> str:
    """Return the name of the release that gives each client its intercept under a method."""
    return f"{method}: intercepts"


def errors_of(method: str) -> str:
    """Return the name of the release that gives a method's intervals their width."""
    return f"{method}: errors"


def whole_noise(privacy: PrivacyConfig) -> float:
    """Return the noise multiplier of a single release that takes the whole budget."""
    from dp_accounting import get_sigma_gaussian

    return float(get_sigma_gaussian(privacy.epsilon, privacy.delta))


def steps_for(privacy: PrivacyConfig, sizes: np.ndarray) -> int:
    """Return the default number of steps.

    More steps fit finer directions of the inputs, which only little noise leaves visible.
    """
    noise_sources = 1 if privacy.trust == "ranks" else len(sizes)
    signal = sizes.sum() / math.sqrt(noise_sources) / whole_noise(privacy)
    return int(np.clip(signal / 4, MIN_STEPS, MAX_STEPS))


def size_releases(privacy: PrivacyConfig, clients: int) -> list[Release]:
    """Return the releases that count the protected units, on which all others build."""
    if privacy.unit == "client":
        return [Release(TOTAL_SIZE, 1.0)]
    if privacy.trust == "ranks" and clients > 1:
        return [Release(SIZES, 0.5), Release(TOTAL_SIZE, 0.5)]
    return [Release(SIZES, 1.0)]


def later_releases(
    config: Config, encoding: Encoding, sizes: np.ndarray, uses: Uses
) -> list[Release]:
    """Return all releases but those of the sizes and of test rows, with shares that sum to 1."""
    assert config.privacy
    shares = _shared_shares(config.privacy, encoding, sizes, uses)
    releases = [Release(name, share) for name, share in shares.items()]
    method_share = (1 - sum(shares.values())) / len(config.methods)
    if config.privacy.unit == "client":
        turns, sampling_rate = config.fed.rounds, config.fed.share
    else:
        turns, sampling_rate = config.train.steps, 1.0

    for method in config.methods:
        afterwards = {}
        if method in uses.intercepts:
            afterwards[intercepts_of(method)] = INTERCEPTS_SHARE
        if encoding.task.bins:
            afterwards[errors_of(method)] = ERRORS_SHARE
        training_share = method_share * (1 - sum(afterwards.values()))
        releases.append(
            Release(
                gradients_of(method), training_share, planned=turns, sampling_rate=sampling_rate
            )
        )
        releases += [Release(name, method_share * share) for name, share in afterwards.items()]
    return releases


def _shared_shares(
    privacy: PrivacyConfig, encoding: Encoding, sizes: np.ndarray, uses: Uses
) -> dict[str, float]:
    """Return the share of each release that serves all methods."""
    shares = {} if privacy.known == "from-data" else dict(SCALING_SHARES)
    shares |= encoding.task.private_releases
    if privacy.unit == "client":
        # These must not depend on the sizes, since the rounds are sampled. See accounting.py.
        return shares | {SCORES: CLIENT_SCORES_SHARE}

    need = _summaries_need(whole_noise(privacy), encoding, sizes)
    could_show_conflicts = need <= MAX_SUMMARIES_NEED and len(sizes) > 1
    has_summaries = uses.divergence or (uses.conflicts and could_show_conflicts)
    if uses.counts:
        shares[COUNTS] = COUNTS_SHARE
    elif has_summaries:
        shares[COUNTS] = MINOR_COUNTS_SHARE
    if has_summaries:
        shares[SUMMARIES] = float(np.clip(need, *SUMMARIES_SHARES))
    return shares


def _summaries_need(noise: float, encoding: Encoding, sizes: np.ndarray) -> float:
    """Return the share at which a conflict of two usual clients would be four times their noise."""
    strata = encoding.task.stratum_count
    width = min(math.prod(encoding.input_shape), SUMMARY_WIDTH)
    signal = CONFLICT * float(np.median(sizes)) ** 2 / (2 * strata * noise**2)
    return 4 * ((strata - 1) * width + 20) / signal
