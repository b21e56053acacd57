"""The scales of the inputs and the target, and the label counts, from noisy sums.

Each estimate is drawn towards what the schema alone would suggest, as far as it is noisy.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aclmpi.data.features.encoding import Encoding
from aclmpi.data.schema import Range
from aclmpi.privacy.vault import Vault
from aclmpi.tasks.task import NoisyMean, Task

MEANS, SPREADS = "means", "spreads"
COUNTS, SUBJECTS = "label counts", "subjects"
# Before any data, in halves of a range: the doubt about a mean, and a mean absolute deviation.
DOUBT, USUAL_SPREAD = 0.4, 0.3
TARGET_WEIGHT = 2.0


class Columns(NamedTuple):
    """What is known of each input, or channel, but for a text's tokens."""

    centre: np.ndarray
    half: np.ndarray  # of its range
    measured: np.ndarray  # whether it is a number, and not a category or a flag
    reach: np.ndarray  # its part of an example's squared length, in halves of a range


def columns_of(encoding: Encoding) -> Columns:
    rows: list[tuple[float, float, bool, float]] = []
    for feature in encoding.reader.get("features", []):
        if (categories := feature["categories"]) is None:
            rows += [(0, 1, True, 1), *[(0, 1, False, 0)] * feature["flagged"]]
        else:
            rows += [(0, 1, False, 1 / max(len(categories), 1))] * len(categories)
    if width := encoding.reader.get("backbone", {}).get("width"):
        rows += [(0, 3 / math.sqrt(width), True, 1 / 9)] * width  # its features have length 1
    elif not (rows or encoding.text):
        low, high = encoding.bounds or (-1, 1)
        rows = [((low + high) / 2, (high - low) / 2, True, 1)] * encoding.shape[-1]
    centre, half, measured, reach = np.array(rows, float).reshape(-1, 4).T
    return Columns(centre, half, measured > 0, reach)


def usual_length(encoding: Encoding) -> float:
    """Of a standardised example, with the 1 that an intercept stands for."""
    if len(encoding.shape) > 1:
        return math.sqrt(math.prod(encoding.input_shape) + 1)
    columns = columns_of(encoding)
    words = min(encoding.text.length, 16) if encoding.text else 0
    return math.sqrt(np.where(columns.measured, 1, columns.reach / 2).sum() + words + 1)


def with_noisy_scales(encoding: Encoding, ends: Range | None, vault: Vault) -> Encoding:
    """Collective. `ends` is the range of a number to predict, which is scaled along."""
    centre, half, measured, reach = columns_of(encoding)
    count, weights = len(centre), np.ones(len(centre))
    if ends:
        added = (sum(ends) / 2, (ends[1] - ends[0]) / 2, True, TARGET_WEIGHT**2, TARGET_WEIGHT)
        centre, half, measured, reach, weights = map(
            np.append, (centre, half, measured, reach, weights), added
        )

    def average(name: str, about: np.ndarray, signed: bool, bound: float) -> tuple[np.ndarray, ...]:
        constants = torch.tensor(np.array([centre, half, about, weights * (measured | signed)]))

        def statistic(x: Tensor, y: Tensor, _: Tensor) -> Tensor:
            middle, unit, origin, weight = constants.to(x.device, torch.float32)
            values = x[..., :count].float().reshape(len(x), math.prod(x.shape[1:-1]), count)
            if ends:
                values = torch.cat(
                    [values, y.float()[:, None, None].expand(-1, values.shape[1], 1)], 2
                )
            values = ((values - middle) / unit).clamp(-1, 1) - origin
            return (values if signed else values.abs()).mean(1) * weight

        found = vault.noisy_mean(name, statistic, len(centre), bound)
        assert found
        return found[0] / weights, found[1] / weights

    length = math.sqrt(reach.sum())
    mean, noise = average(MEANS, 0 * centre, True, length * (0.8 if len(centre) > 8 else 1))
    mean = (mean * DOUBT**2 / (DOUBT**2 + noise**2)).clip(-1, 1)
    spread, noise = average(SPREADS, mean, False, length * (0.5 if len(centre) > 8 else 1))
    common, doubt = USUAL_SPREAD, USUAL_SPREAD / 2
    if (inputs := measured[:count]).any():
        trust = doubt**2 / (doubt**2 + np.mean(noise**2) / inputs.sum())
        common = max(common + trust * (spread[:count][inputs].mean() - common), 1e-3)
    prior = np.where(np.arange(len(centre)) < count, common, USUAL_SPREAD)
    spread = prior + (spread - prior) * prior**2 / (prior**2 + 4 * noise**2)
    spread = np.maximum(spread, np.minimum(prior, 2 * noise + prior / 10)) * math.sqrt(math.pi / 2)
    means, stds = centre + half * mean, np.where(measured, half * spread, 1)
    target = (
        encoding.task.with_scale(means[-1].item(), stds[-1].item()).stored()
        if ends
        else encoding.target
    )
    return replace(
        encoding,
        mean=[*means[:count].tolist(), *encoding.mean[count:]],
        std=[*stds[:count].tolist(), *encoding.std[count:]],
        target=target,
    )


def with_noisy_coding(task: Task, vault: Vault) -> Task:
    """Return the task as its own releases improve it. Every rank must call it."""

    def release_mean(
        name: str, statistic: Callable[[Tensor], Tensor], width: int, bound: float
    ) -> NoisyMean:
        released = vault.noisy_mean(name, lambda x, y, clients: statistic(y), width, bound)
        assert released
        return NoisyMean(*released, units=vault.units.sum())

    return task.with_noisy_coding(release_mean)


def noisy_subjects(sizes: np.ndarray, vault: Vault) -> np.ndarray:
    """Collective: how many each client has."""
    counts = vault.noisy_sum_by_client(
        SUBJECTS, lambda x, *_: torch.ones(len(x), 1, device=x.device), 1, 1.0
    )
    assert counts is not None
    pooled = sizes * np.clip(counts.sum() / sizes.sum(), 1 / sizes.max(), 1)
    trust = pooled**2 / (pooled**2 + 4 * vault.ledger[SUBJECTS].noise ** 2)
    return (pooled + trust * (counts[:, 0] - pooled)).clip(1, sizes)


def noisy_counts(encoding: Encoding, sizes: np.ndarray, vault: Vault) -> np.ndarray:
    """Collective: whole numbers that sum to `sizes`."""
    task = encoding.task

    def statistic(_: Tensor, y: Tensor, __: Tensor) -> Tensor:
        return torch.eye(task.stratum_count)[task.strata(task.encode(y.cpu().numpy()))].to(y.device)

    counts, noise = (
        vault.noisy_sum_by_client(COUNTS, statistic, task.stratum_count, 1.0),
        vault.ledger[COUNTS].noise,
    )
    assert counts is not None
    units = vault.units[:, None]
    shares = counts / units + (1 - counts.sum(1, keepdims=True) / units) / task.stratum_count
    common, errors = np.average(shares, 0, vault.units**2), (noise / units) ** 2
    variety = max(
        float(np.average(((shares - common) ** 2 - errors).mean(1), 0, vault.units**2)), 1e-4
    )
    trust = variety / (variety + errors)
    # Noise must not pass for a class that never occurs.
    floor = np.minimum(np.sqrt(trust * errors) / 3, 1 / task.stratum_count)
    return spread_over(np.maximum(common + trust * (shares - common), floor), sizes)


def spread_over(shares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    running = np.cumsum(shares, 1)
    return np.diff(np.round(running / running[:, -1:] * sizes[:, None]), prepend=0).astype(np.int64)
