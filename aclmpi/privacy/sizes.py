"""How many protected units each client has, and of which classes, from noisy counts.

Each estimate is drawn towards what is usual among the clients, as far as it is noisy.
"""

import numpy as np
import torch
from torch import Tensor

from aclmpi.privacy import budget
from aclmpi.privacy.accounting import NoisySum
from aclmpi.privacy.vault import Side, Vault
from aclmpi.tasks.task import Task

# However alike the noisy sizes look, clients are taken to differ by this share of their mean.
LEAST_SIZE_SPREAD = 0.2
# No client is taken to be smaller than this share of the doubt about its size.
LEAST_SIZE = 0.5


def noisy_sizes(vault: Vault) -> np.ndarray:
    """Return each client's estimated number of protected units. Every rank must call it."""

    def one_each(x: Tensor, y: Tensor, clients: Tensor) -> Tensor:
        return torch.ones(len(x), 1, device=x.device)

    by_client = total = None
    if budget.SIZES in vault.ledger:
        by_client = vault.noisy_sums_of_clients(budget.SIZES, one_each, 1, 1.0, side=Side.TRAINING)
    if budget.TOTAL_SIZE in vault.ledger:
        total = vault.noisy_total(budget.TOTAL_SIZE, one_each, 1, 1.0, side=Side.TRAINING)
    estimates = [total, by_client.over_clients() if by_client else None]
    total_size = _likeliest_total([estimate for estimate in estimates if estimate])
    if by_client is None:
        return np.array([total_size])
    return _sizes_within(total_size, by_client)


def _likeliest_total(estimates: list[NoisySum]) -> float:
    """Return the estimates' mean by their precision, but no less than its own deviation."""
    precisions = [estimate.noise**-2 for estimate in estimates]
    mean = np.average([estimate.values[0] for estimate in estimates], weights=precisions)
    return float(max(mean, sum(precisions) ** -0.5, 1))


def _sizes_within(total: float, released: NoisySum) -> np.ndarray:
    counts = released.values[:, 0]
    usual = total / len(counts)
    noise_variance = released.noise**2
    variety = max(counts.var() - noise_variance, (LEAST_SIZE_SPREAD * usual) ** 2)
    trust = variety / (variety + noise_variance)
    sizes = usual + trust * (counts - counts.mean())
    sizes = sizes.clip(LEAST_SIZE * np.sqrt(trust * noise_variance))
    return (sizes * total / sizes.sum()).clip(1)


def noisy_label_counts(task: Task, sizes: np.ndarray, vault: Vault) -> np.ndarray:
    """Return whole counts of each stratum that sum to `sizes`. Every rank must call it."""
    strata = task.stratum_count

    def one_hot_strata(x: Tensor, y: Tensor, clients: Tensor) -> Tensor:
        return torch.eye(strata)[task.strata(task.encode(y.cpu().numpy()))].to(y.device)

    released = vault.noisy_sums_of_clients(
        budget.COUNTS, one_hot_strata, strata, 1.0, side=Side.TRAINING
    )
    assert released
    units = vault.units[:, None]
    shares = released.values / units
    shares += (1 - shares.sum(1, keepdims=True)) / strata  # so that each client's sum to 1
    errors = (released.noise / units) ** 2

    precisions = vault.units**2
    common = np.average(shares, axis=0, weights=precisions)
    excess = ((shares - common) ** 2 - errors).mean(1)
    variety = max(float(np.average(excess, weights=precisions)), 1e-4)
    trust = variety / (variety + errors)
    # Noise must not pass for a class that never occurs.
    floor = np.minimum(np.sqrt(trust * errors) / 3, 1 / strata)
    return spread_over(np.maximum(common + trust * (shares - common), floor), sizes)


def spread_over(shares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return whole numbers in the proportions of each row of `shares`, which sum to its size."""
    running = np.cumsum(shares, 1)
    running_counts = np.round(running / running[:, -1:] * sizes[:, None])
    return np.diff(running_counts, prepend=0).astype(np.int64)
