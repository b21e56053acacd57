"""Cutting follow-up into periods, each with the rate of events among all clients."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.quantiles import quantiles
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.tasks.task import ReleaseMean

MAX_PERIODS = 10
EVENTS_A_PERIOD = 10

# Under privacy the periods' starts and the quartiles are fixed, as shares of the longest time.
FIXED_STARTS = np.array([0, 0.05, 0.15, 0.4])
FIXED_QUARTILES = np.array([0.1, 0.25, 0.5])
HAZARD_RELEASE = "hazard"

EVENT_COUNT = Label("the number of events", Content.COUNTS)
ROUNDED_LONGEST_TIME = Label("the longest follow-up, rounded up", Content.SCHEMA)
EVENTS_AND_EXPOSURE = Label("events and time at risk in each period", Content.COUNTS)


@dataclass(frozen=True)
class Times:
    """The periods of follow-up. Each has a start and a rate of events; the last has no end."""

    starts: list[float]
    rates: list[float]
    quartiles: list[float]  # of the events' times
    longest: float


def rounded_longest_time(times: np.ndarray, world: World) -> float:
    """Return the longest of all ranks' times, rounded up to two digits. Every rank must call it."""
    own = float(times.max(initial=0))
    if own > 0:
        step = 10 ** (math.floor(math.log10(own)) - 1)
        own = math.ceil(own / step) * step
    return float(world.aggregator.max(ROUNDED_LONGEST_TIME, np.array([own]))[0])


def fit_periods(times: np.ndarray, happened: np.ndarray, world: World) -> Times:
    """Return periods with about equally many events. Every rank must call it.

    `happened` says of each time whether the event came then, or follow-up ended.
    """
    event_times = times[happened]
    times = times.astype(np.float64)
    event_count = int(world.aggregator.sum(EVENT_COUNT, np.array([len(event_times)]))[0])
    longest = float(quantiles(times[:, None], np.ones(1), world)[0, 0])
    if not (event_count and longest):
        problem = "Every training time is 0" if event_count else "No training row has an event"
        raise InputError(
            f"{problem}, so there is nothing to learn. Check the columns of the time and the event."
        )

    min_count = world.aggregator.min_count
    if event_count < min_count:
        raise InputError(
            f"Fewer than {min_count} training rows have an event, so their times cannot be hidden "
            "as disclosure.min_count asks. Add rows, or lower it."
        )

    period_count = int(np.clip(event_count // EVENTS_A_PERIOD, 1, MAX_PERIODS))
    shares = np.concatenate([np.arange(1, 5) / 4, np.arange(1, period_count) / period_count])
    found = quantiles(event_times[:, None], shares, world)[0].tolist()
    lower, median, upper, last_event, *cuts = found
    starts = np.array(sorted({0.0, *(cut for cut in cuts if cut < last_event)}))

    lengths = np.diff(starts, append=np.inf)
    own_exposure = [
        (times - start).clip(0, length).sum() for start, length in zip(starts, lengths, strict=True)
    ]
    period_of_event = (np.searchsorted(starts, event_times) - 1).clip(0)
    own_events = np.bincount(period_of_event, minlength=len(starts))
    events, exposure = world.aggregator.sum(
        EVENTS_AND_EXPOSURE, np.array([own_events, own_exposure])
    )
    # Rounded, so that the order of the sums over the ranks cannot show.
    rates = [float(f"{rate:.6g}") for rate in events / exposure]
    return Times(starts.tolist(), rates, [lower, median, upper], longest)


def fixed_periods(longest: float, events_by_longest: np.ndarray | None = None) -> Times:
    """Return periods that follow from the longest time alone.

    `events_by_longest` has each period's rate, in events over that time. It is 1 by default.
    """
    if events_by_longest is None:
        events_by_longest = np.ones(len(FIXED_STARTS))
    return Times(
        starts=(FIXED_STARTS * longest).tolist(),
        rates=(events_by_longest / longest).tolist(),
        quartiles=(FIXED_QUARTILES * longest).tolist(),
        longest=longest,
    )


def noisy_periods(longest: float, release_mean: ReleaseMean) -> Times:
    """Return the fixed periods with rates from one noisy mean. Every rank must call it.

    Each rate is drawn towards the overall one, as far as it is noisy.
    """
    period_count = len(FIXED_STARTS)
    lengths = np.diff(FIXED_STARTS, append=1)

    def events_and_follow_up(targets: Tensor) -> Tensor:
        """Return a 1 in the period of each event, then half the followed share of each period."""
        starts, spans = torch.tensor(np.array([FIXED_STARTS, lengths])).to(targets)
        times = targets[:, :1] / longest
        last_period = torch.nn.functional.one_hot((times > starts[1:]).sum(1), period_count)
        followed = ((times - starts) / spans).clamp(0, 1)
        return torch.cat([last_period * targets[:, 1:], followed / 2], 1)

    mean = release_mean(HAZARD_RELEASE, events_and_follow_up, 2 * period_count, math.sqrt(2))
    events, half_followed = mean.values.clip(0).reshape(2, -1)
    exposure = 2 * half_followed * lengths
    doubt = 3 * mean.noise + 3 / mean.units
    overall_rate = (events.sum() + doubt) / (exposure.sum() + doubt)
    return fixed_periods(longest, (events + doubt) / (exposure + doubt / overall_rate))
