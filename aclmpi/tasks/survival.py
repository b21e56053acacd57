"""Predicting the time to an event, from follow-up that may have ended first.

The hazard is constant within each period of `Times`. A model's first output, the risk, is added
to the logarithm of all clients' rate; its second tilts that from the early periods to the late.
The likelihood is then a sum over examples, which Cox's partial likelihood is not.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aclmpi.data.targets import Times
from aclmpi.tasks.base import PlainTask
from aclmpi.tasks.concordance import concordance
from aclmpi.tasks.metrics import Estimate, Metric, mean_of

# A record's columns.
LOSS, TIME, EVENT, RISK, TILT = range(5)
# The tilt's effect on the last period. It is small, so that hazards stay nearly proportional.
TILT_REACH = 0.3
# Above this log hazard ratio, the hazard grows in a straight line, so that no step overflows.
STEEPEST = 6.0
# An event counts as having come after at least this much of the usual hazard. At time 0, any
# risk would otherwise be too low.
LEAST_EXPOSURE = 1e-3


class Survival(PlainTask):
    name, width, record_width = "survival", 2, 5
    beside: Mapping[str, tuple[str, ...]] = MappingProxyType({"concordance": ("brier",)})

    def __init__(self, target: Times) -> None:
        self.target, count = target, len(target.starts)
        tilts = np.linspace(-TILT_REACH, TILT_REACH, count) * (count > 1)
        lengths = np.diff(target.starts, append=np.inf)
        self._periods = {
            "cpu": torch.tensor(np.array([target.starts, lengths, target.rates, tilts]))
        }
        rounded = {float(f"{time:.2g}") for time in target.quartiles}
        self.times = sorted(rounded - {0}) or [target.longest]
        self.metrics = [
            Metric("concordance", "concordance", lambda r: concordance(*r[:, TIME:TILT].T)),
            Metric("brier", "Brier score", self._brier, False),
        ]

    def describe(self) -> str:
        return "survival"

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        ratios, hazards, period = self._hazards(outputs, targets[:, 0], LEAST_EXPOSURE)
        return hazards - targets[:, 1] * ratios.gather(1, period[:, None])[:, 0]

    def curvatures(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._hazards(outputs, targets[:, 0], LEAST_EXPOSURE)[1]

    def records(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.column_stack([self.losses(outputs, targets), targets, outputs])

    def readout(self, outputs: Tensor) -> Tensor:
        return outputs[:, :1]

    def columns(
        self, outputs: Tensor, margins: np.ndarray, at: Sequence[float], notes: list[str]
    ) -> dict[str, Any]:
        if at and max(at) > self.target.longest:
            notes.append(
                f"No training row was followed beyond {self.target.longest:g}. After that, the "
                "hazard is taken to stay as it was."
            )
        curves = {
            f"s({time:.10g})": self.chances(outputs, time).numpy() for time in at or self.times
        }
        return {"risk": outputs[:, 0].numpy()} | curves

    def chances(self, outputs: Tensor, time: float) -> Tensor:
        """Of no event by `time`."""
        return torch.exp(-self._hazards(outputs, torch.full_like(outputs[:, 0], time), 0.0)[1])

    def _hazards(self, outputs: Tensor, times: Tensor, least: float) -> tuple[Tensor, ...]:
        """Log hazard ratios (n, periods), the cumulative hazard at `times`, and their periods."""
        if (device := str(outputs.device)) not in self._periods:
            self._periods[device] = self._periods["cpu"].to(device)
        starts, lengths, rates, tilts = self._periods[device].to(outputs.dtype)
        ratios = outputs[:, :1] + outputs[:, 1:] * tilts
        factors = ratios.clamp(max=STEEPEST).exp() * (1 + (ratios - STEEPEST).relu())
        exposure = torch.minimum((times[:, None] - starts).clamp(min=0), lengths) * rates
        hazards = (factors * exposure).sum(1) + least * factors[:, 0]
        return ratios, hazards, (times[:, None] > starts[1:]).sum(1)

    def _brier(self, records: np.ndarray) -> Estimate | None:
        """Graf's, weighted by the chance of being followed so long; the mean over those of the
        default times that some example was followed beyond."""
        times, events = records[:, TIME], records[:, EVENT] > 0
        followed, errors = kaplan_meier(times, ~events), []
        weights = events / np.maximum(followed(np.nextafter(times, -1)), 1e-12)
        for time in (time for time in self.times if time < times.max()):
            chances = self.chances(torch.from_numpy(records[:, RISK : TILT + 1]), time).numpy()
            later = (1 - chances) ** 2 / followed(np.array(time))
            errors.append(np.where(times > time, later, weights * chances**2))
        return mean_of(np.mean(errors, 0)) if errors else None


def kaplan_meier(times: np.ndarray, happened: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    from scipy.stats import CensoredData, ecdf

    return ecdf(CensoredData.right_censored(times, ~happened)).sf.evaluate
