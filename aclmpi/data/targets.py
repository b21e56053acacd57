"""From the user's targets to a model's, by a coding that is fitted to training examples.

Planning counts and summarises examples by class. Numbers and times have strata for that.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from aclmpi.distributed.quantiles import quantiles
from aclmpi.distributed.world import World
from aclmpi.errors import InputError

MAX_PERIODS = 10
EVENTS_A_PERIOD = 10


@dataclass(frozen=True)
class Classes:
    count: int
    task: str = "classification"

    def coded(self, y: np.ndarray) -> np.ndarray:
        return y.astype(np.int64)

    def strata(self, coded: np.ndarray) -> np.ndarray:
        return coded


@dataclass(frozen=True)
class Numbers:
    """Standardised. The strata lie between the `quartiles` of the coded values."""

    mean: float
    std: float
    quartiles: list[float]
    task: str = "regression"

    @property
    def count(self) -> int:
        return len(self.quartiles) + 1

    def coded(self, y: np.ndarray) -> np.ndarray:
        return ((y - self.mean) / self.std).astype(np.float32)

    def strata(self, coded: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.array(self.quartiles, np.float32), coded)


@dataclass(frozen=True)
class Times:
    """Rows of time and event. Follow-up is cut into periods with about equally many events.

    Each has its start, and the rate of events among all clients; the last has no end. The
    strata are early events, late events, and censored.
    """

    starts: list[float]
    rates: list[float]
    quartiles: list[float]  # of the events' times
    longest: float
    task: str = "survival"
    count = 3

    def coded(self, y: np.ndarray) -> np.ndarray:
        return y.reshape(-1, 2).astype(np.float32)

    def strata(self, coded: np.ndarray) -> np.ndarray:
        return np.where(coded[:, 1] > 0, coded[:, 0] > np.float32(self.quartiles[1]), 2)


Target = Classes | Numbers | Times


def target_of(labels: list[Any], stored: dict[str, Any]) -> Target:
    if not stored:
        return Classes(len(labels))
    return Numbers(**stored) if stored["task"] == "regression" else Times(**stored)


def fitted_target(task: str, own: list[np.ndarray], world: World) -> dict[str, Any]:
    """Collective: what a run stores of the coding, from the training targets of `own` clients."""
    if task == "regression":
        return asdict(_numbers(np.concatenate([np.zeros(0), *own]), world))
    if task == "survival":
        return asdict(_times(np.concatenate([np.zeros((0, 2)), *own]).astype(np.float32), world))
    return {}


def _numbers(y: np.ndarray, world: World) -> Numbers:
    count, total = world.sum(np.array([len(y), y.sum()]))
    mean = float(total / count)
    std = float(np.sqrt(world.sum(np.array([np.square(y - mean).sum()]))[0] / count))
    if std <= 1e-12 * abs(mean):
        raise InputError(
            f"Every training target is {mean:g}, so there is nothing to predict. "
            "Check that this is the right column or array."
        )
    # Rounded, so that the order of the sums over the ranks cannot show.
    digits = 6 - int(np.floor(np.log10(std)))
    scale = Numbers(round(mean, digits), round(std, digits), [])
    *quartiles, top = quantiles(scale.coded(y)[:, None], np.arange(1, 5) / 4, world)[0].tolist()
    return Numbers(scale.mean, scale.std, sorted(set(quartiles) - {top}))


def _times(y: np.ndarray, world: World) -> Times:
    times, happened = y[:, 0].astype(np.float64), y[y[:, 1] > 0, :1]
    events = int(world.sum(np.array([len(happened)]))[0])
    longest = float(world.max(np.array([times.max(initial=0)]))[0])
    if not (events and longest):
        raise InputError(
            f"{'Every training time is 0' if events else 'No training row has an event'}, so "
            "there is nothing to learn. Check the columns of the time and the event."
        )
    periods = int(np.clip(events // EVENTS_A_PERIOD, 1, MAX_PERIODS))
    shares = np.concatenate([np.arange(1, 5) / 4, np.arange(1, periods) / periods])
    found = quantiles(happened, shares, world)[0].tolist()
    starts = np.array(sorted({0.0, *(time for time in found[4:] if time < found[3])}))
    exposed = [(times - a).clip(0, b - a).sum() for a, b in _spans(starts)]
    places = (np.searchsorted(starts, happened[:, 0]) - 1).clip(0)
    counts, exposure = world.sum(np.array([np.bincount(places, minlength=len(starts)), exposed]))
    rates = [float(f"{rate:.6g}") for rate in counts / exposure]
    return Times(starts.tolist(), rates, found[:3], longest)


def _spans(starts: np.ndarray) -> list[tuple[float, float]]:
    return list(zip(starts, [*starts[1:], np.inf], strict=True))
