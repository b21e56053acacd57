"""The ε of some Gaussian releases, and the noise at which they use up a budget.

Without sampling, the releases together are exactly one Gaussian mechanism, also where later ones
were chosen by the outcome of earlier ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

# Of the noise's scale, in the search with sampling.
BISECTIONS = 8


@dataclass
class Release:
    """Values are in units of their clipping bound, so `noise` is also the noise multiplier."""

    release: str
    share: float  # of the budget, in 1 / noise²
    planned: int = 1
    sampling_rate: float = 1.0
    sensitivity: float = 1.0
    noise: float = math.inf
    count: int = 0  # of those planned, how many may have been seen
    lost: list[int] = field(default_factory=list)  # which of them no checkpoint has


def epsilon_of(releases: Sequence[Release], delta: float) -> float:
    import dp_accounting

    made = [release for release in releases if release.count]
    if all(release.sampling_rate == 1 for release in made):
        precision = sum(release.count / release.noise**2 for release in made)
        return float(dp_accounting.get_epsilon_gaussian(precision**-0.5, delta)) if made else 0.0
    loose = _composed(dp_accounting.rdp.RdpAccountant(), made, delta)
    grid = max(loose / 2000, 1e-5)
    tight = dp_accounting.pld.PLDAccountant(value_discretization_interval=grid)
    return min(loose, _composed(tight, made, delta))


def _composed(accountant: Any, releases: Sequence[Release], delta: float) -> float:
    from absl import logging
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent

    logging.set_verbosity(logging.ERROR)  # it reports each order of RDP that it leaves out
    for release in releases:
        event = GaussianDpEvent(release.noise)
        sampled = PoissonSampledDpEvent(release.sampling_rate, event)
        accountant.compose(sampled if release.sampling_rate < 1 else event, release.count)
    return float(accountant.get_epsilon(delta))


def calibrated(
    wanted: Sequence[Release], spent: Sequence[Release], epsilon: float, delta: float
) -> list[Release]:
    """The `wanted` releases, with the noise at which all of them and `spent` come to `epsilon`."""
    import dp_accounting

    total = sum(release.share for release in wanted)

    def at(scale: float) -> list[Release]:
        def noise(r: Release) -> float:
            return scale * r.sampling_rate * math.sqrt(r.planned * total / r.share)

        return [replace(r, share=r.share / total, noise=noise(r)) for r in wanted]

    def fits(scale: float) -> bool:
        whole = [replace(release, count=release.planned) for release in at(scale)]
        return epsilon_of([*spent, *whole], delta) <= epsilon

    left = dp_accounting.get_sigma_gaussian(epsilon, delta) ** -2
    low = high = (1 + 1e-6) / math.sqrt(left - sum(r.count / r.noise**2 for r in spent))
    while not fits(high):  # sampling helps somewhat less than its rate says
        low, high = high, 1.5 * high
    for _ in range(BISECTIONS * (low < high)):
        middle = (low + high) / 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return at(high)
