"""The ε of some Gaussian releases, and the noise at which they use up a budget.

Without sampling, the releases together are exactly one Gaussian mechanism, whose 1 / noise² is
the sum of theirs. That also holds where later ones, and their noise, were chosen by the outcome
of earlier ones (Smith and Thakurta, "Fully Adaptive Composition for Gaussian Differential
Privacy", 2022). With sampling it does not, so a sampled release never depends on an earlier one
for its rate, its number of turns or its noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

# How often the search for the noise of sampled releases halves its interval.
BISECTIONS = 8
# Keeps rounding from carrying the total past the budget.
SAFETY_FACTOR = 1 + 1e-6


@dataclass
class Release:
    """One entry of the ledger: a noisy sum, which may be made in several turns.

    Values are in units of their clipping bound, so `noise` is also the noise multiplier.
    """

    release: str  # its name
    share: float  # of the budget, in 1 / noise²
    planned: int = 1  # turns
    sampling_rate: float = 1.0
    sensitivity: float = 1.0
    noise: float = math.inf
    count: int = 0  # of the planned turns, how many may have been seen
    lost: list[int] = field(default_factory=list)  # which of those no checkpoint has

    def completed(self) -> "Release":
        """Return the release as it will be once all its turns are made."""
        return replace(self, count=self.planned)


@dataclass(frozen=True)
class NoisySum:
    """Released values, and the deviation of the noise in each."""

    values: np.ndarray
    noise: float

    def over_clients(self) -> "NoisySum":
        """Return the sum of the rows, of which each client's has a noise of its own."""
        return NoisySum(self.values.sum(0), self.noise * math.sqrt(len(self.values)))


def epsilon_of(releases: Sequence[Release], delta: float) -> float:
    """Return the ε that the turns made so far come to, at this δ."""
    import dp_accounting

    made = [release for release in releases if release.count]
    if not made:
        return 0.0
    if all(release.sampling_rate == 1 for release in made):
        return float(dp_accounting.get_epsilon_gaussian(_precision(made) ** -0.5, delta))
    # Rényi's bound is quick and loose. It sets the grid of the tight one, and both are valid.
    loose = _compose(dp_accounting.rdp.RdpAccountant(), made, delta)
    grid = max(loose / 2000, 1e-5)
    tight = _compose(
        dp_accounting.pld.PLDAccountant(value_discretization_interval=grid), made, delta
    )
    return min(loose, tight)


def calibrate(
    wanted: Sequence[Release], spent: Sequence[Release], epsilon: float, delta: float
) -> list[Release]:
    """Return the `wanted` releases with the noise at which they and `spent` come to `epsilon`.

    They divide what is left in proportion to their shares, which then sum to 1.
    """
    import dp_accounting

    total_share = sum(release.share for release in wanted)

    def at_scale(scale: float) -> list[Release]:
        releases = []
        for release in wanted:
            share = release.share / total_share
            noise = scale * release.sampling_rate * math.sqrt(release.planned / share)
            releases.append(replace(release, share=share, noise=noise))
        return releases

    def fits(scale: float) -> bool:
        completed = [release.completed() for release in at_scale(scale)]
        return epsilon_of([*spent, *completed], delta) <= epsilon

    whole_precision = dp_accounting.get_sigma_gaussian(epsilon, delta) ** -2
    too_low = enough = SAFETY_FACTOR / math.sqrt(whole_precision - _precision(spent))
    # Without sampling that is the answer. Sampling helps somewhat less than its rate says.
    while not fits(enough):
        too_low, enough = enough, 1.5 * enough
    if too_low < enough:
        for _ in range(BISECTIONS):
            middle = (too_low + enough) / 2
            if fits(middle):
                enough = middle
            else:
                too_low = middle
    return at_scale(enough)


def _precision(releases: Sequence[Release]) -> float:
    return sum(release.count / release.noise**2 for release in releases)


def _compose(accountant: Any, releases: Sequence[Release], delta: float) -> float:
    from absl import logging
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent

    logging.set_verbosity(logging.ERROR)  # it reports each order of RDP that it leaves out
    for release in releases:
        event = GaussianDpEvent(release.noise)
        if release.sampling_rate < 1:
            event = PoissonSampledDpEvent(release.sampling_rate, event)
        accountant.compose(event, release.count)
    return float(accountant.get_epsilon(delta))
