"""Dividing the budget, and choosing steps and bounds, from public sizes alone."""

import math
from typing import NamedTuple

import numpy as np

from aclmpi.config import Config
from aclmpi.data.features.encoding import Encoding
from aclmpi.privacy.accounting import Release
from aclmpi.privacy.scaling import COUNTS, MEANS, SPREADS, SUBJECTS

SUMMARIES = "summaries"
SUMMARY_WIDTH = 48
# The squared distance between two clients' means of a class that is worth telling apart.
CONFLICT = 0.3
STEPS = (15, 100)


class Uses(NamedTuple):
    """What a run's methods ask for, beside their training."""

    counts: bool
    divergence: bool  # from summaries, whatever their noise
    conflicts: bool  # from summaries, if those can show any
    intercepts: list[str]  # the methods that give each client its own


def gradients_of(method: str) -> str:
    return f"{method}: gradients"


def intercepts_of(method: str) -> str:
    return f"{method}: intercepts"


def errors_of(method: str) -> str:
    return f"{method}: errors"


def whole_noise(config: Config) -> float:
    """Of one release that takes the whole budget."""
    from dp_accounting import get_sigma_gaussian

    assert config.privacy
    return float(get_sigma_gaussian(config.privacy.epsilon, config.privacy.delta))


def steps_for(config: Config, sizes: np.ndarray) -> int:
    """More steps fit finer directions of the inputs, which only little noise leaves visible."""
    return int(np.clip(sizes.sum() / math.sqrt(len(sizes)) / whole_noise(config) / 4, *STEPS))


def releases(config: Config, encoding: Encoding, sizes: np.ndarray, uses: Uses) -> list[Release]:
    assert config.privacy
    task, by_client = encoding.task, config.privacy.unit == "client"
    shares = {} if config.privacy.known == "from-data" else {MEANS: 0.04, SPREADS: 0.03}
    shares |= task.private_releases
    needed = _summary_share(whole_noise(config), encoding, sizes)
    summarised = uses.divergence or (uses.conflicts and needed <= 2 and len(sizes) > 1)
    shares |= {SUBJECTS: 0.02} if config.data.subject and not by_client else {}
    if uses.counts or summarised:
        shares[COUNTS] = 0.1 if uses.counts else 0.03
    shares |= {SUMMARIES: float(np.clip(needed, 0.05, 0.25))} if summarised else {}
    found = [Release(name, share) for name, share in shares.items()]
    each = (1 - sum(shares.values())) / len(config.methods)
    turns = (config.fed.rounds, config.fed.share) if by_client else (config.train.steps, 1.0)
    for method in config.methods:
        last = {intercepts_of(method): 0.2} if method in uses.intercepts else {}
        last |= {errors_of(method): 0.03} if task.bins else {}
        found.append(Release(gradients_of(method), each * (1 - sum(last.values())), *turns))
        found += [Release(name, each * share) for name, share in last.items()]
    return found


def _summary_share(noise: float, encoding: Encoding, sizes: np.ndarray) -> float:
    """That with which a conflict between two usual clients would be four times their noise."""
    strata, width = encoding.task.stratum_count, min(math.prod(encoding.input_shape), SUMMARY_WIDTH)
    signal = CONFLICT * float(np.median(sizes)) ** 2 / (2 * strata * noise**2)
    return 4 * ((strata - 1) * width + 20) / signal
