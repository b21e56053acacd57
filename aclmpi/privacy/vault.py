"""The gate. A private run's rows, for training and for testing, are in here and nowhere else.

A caller says what to compute from one example. The vault clips that, sums it, writes to the
ledger, adds the noise, and only then lets it out. Every rank must call each method that releases
something. Such a method returns None if an earlier attempt at the run has made that release.
"""

import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from aclmpi.data.federation import Federation
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.privacy.accounting import NoisySum
from aclmpi.privacy.clipping import Factors, clipped_sum, clipping_factors
from aclmpi.privacy.ledger import Ledger
from aclmpi.privacy.rows import GuardedRows

BLOCK_VALUES = 2**21

# From examples' inputs, uncoded targets and clients. Row i may depend on example i alone.
Statistic = Callable[[Tensor, Tensor, Tensor], Tensor]
# The same, for each example's gradient.
Gradients = Callable[[Tensor, Tensor, Tensor], Factors]


class Side(Enum):
    """The side of the split that a release reads."""

    TRAINING = "training"
    TEST = "test"


def noised(sums: Tensor, deviations: np.ndarray | float) -> Tensor:
    """Return the sums with Gaussian noise. A generator with no seed takes the system's entropy."""
    noise = np.random.default_rng().standard_normal(sums.shape) * deviations
    return sums + torch.from_numpy(noise).to(sums.device, sums.dtype)


def draw_sample(count: int, rate: float) -> np.ndarray:
    """Return a secret Poisson sample, as a mask: each of `count` is in it with this chance."""
    return np.random.default_rng().random(count) < rate


class Vault:
    """This rank's rows, behind the mechanisms that may read them.

    `units` has each client's estimated number of protected units, once that has been released.
    Where whole clients are protected, all are taken as one, whose units they are.
    """

    def __init__(
        self,
        *,
        training: GuardedRows,
        test: GuardedRows,
        owners: np.ndarray,
        ledger: Ledger,
        world: World,
        trusted_clients: Callable[[], Federation] | None = None,
    ) -> None:
        self.ledger = ledger
        self.world = world
        self.device = training.device
        self.protects_clients = ledger.config.unit == "client"
        self.trusts_ranks = ledger.config.trust == "ranks"
        self.units = np.ones(1 if self.protects_clients else len(owners))
        self.__rows = {Side.TRAINING: training, Side.TEST: test}
        self.__owners = owners
        self.__own_clients = np.flatnonzero(owners == world.rank)
        self.__trusted_clients = trusted_clients

    def trusted_clients(self) -> Federation:
        """Return the real clients with their training rows, where whole clients are protected.

        They are for computing the `updates` of `noisy_mean_update`, and for nothing else.
        """
        assert self.protects_clients and self.__trusted_clients
        return self.__trusted_clients()

    def noisy_sums_of_clients(
        self, name: str, statistic: Statistic, width: int, bound: float, *, side: Side
    ) -> NoisySum | None:
        """Return each client's noisy sum of a statistic, of shape (clients, `width`)."""
        assert not self.protects_clients, "Nothing may be released of a single client."
        if not self._spend(name, side):
            return None
        noise = self.ledger[name].noise
        own = noised(self._clipped_sums(statistic, width, bound, side), noise)
        label = Label(f"{name}: each client's noisy sum", Content.NOISY)
        sums = self.world.aggregator.by_client(label, own.cpu().numpy(), self.__owners)
        return NoisySum(bound * sums, bound * noise)

    def noisy_total(
        self, name: str, statistic: Statistic, width: int, bound: float, *, side: Side
    ) -> NoisySum | None:
        """Return the noisy sum of a statistic over all clients, of shape (`width`,)."""
        if not self.trusts_ranks:
            by_client = self.noisy_sums_of_clients(name, statistic, width, bound, side=side)
            return by_client.over_clients() if by_client else None
        if not self._spend(name, side):
            return None
        noise = self.ledger[name].noise
        own = self._clipped_sums(statistic, width, bound, side).sum(0)
        total = self._sum_with_noise_once(name, own, noise)
        return NoisySum(bound * total.cpu().numpy(), bound * noise)

    def noisy_mean(
        self, name: str, statistic: Statistic, width: int, bound: float
    ) -> NoisySum | None:
        """Return the noisy mean of a statistic over the protected units' training rows."""
        total = self.noisy_total(name, statistic, width, bound, side=Side.TRAINING)
        if total is None:
            return None
        return NoisySum(total.values / self.units.sum(), total.noise / self.units.sum())

    def deviations(self, name: str, weights: csr_array) -> np.ndarray:
        """Return the deviation of the noise in each model's `noisy_gradients`, in bounds."""
        variances = self._variances_needed(name, weights)
        if self.trusts_ranks:
            return np.sqrt(variances.max(axis=1).toarray().ravel())
        return np.sqrt(variances.sum(axis=1))

    def noisy_gradients(
        self,
        name: str,
        turn: int,
        weights: csr_array,
        gradients: Callable[[int], Gradients],
        shape: tuple[int, int],
        bound: float,
    ) -> Tensor | None:
        """Return, for each model, Σ_j weight_j × client j's mean clipped gradient, with noise.

        `gradients(model)` gives the function for one model. `shape` is the length of a gradient,
        and the number of examples to take at a time.
        """
        assert not self.protects_clients
        if not self._spend(name, Side.TRAINING, turn):
            return None
        length, block_rows = shape
        sums = torch.zeros((weights.shape[0], length), device=self.device)
        with self._secret_randomness():
            for model, total in enumerate(sums):
                span = slice(weights.indptr[model], weights.indptr[model + 1])
                feeders = weights.indices[span]
                own_feeders = feeders[self.__owners[feeders] == self.world.rank]
                if not len(own_feeders):
                    continue
                factor = torch.zeros(len(self.units), device=self.device)
                factor[feeders] = torch.from_numpy(weights.data[span] / self.units[feeders]).to(
                    factor
                )
                compute = gradients(model)
                for block in self.__rows[Side.TRAINING].blocks(own_feeders, block_rows):
                    factors = compute(block.x, block.y, block.clients)
                    total += clipped_sum(factors, bound, block.shares * factor[block.clients])

        if self.trusts_ranks:
            deviations = self.deviations(name, weights)[:, None]
            return bound * self._sum_with_noise_once(name, sums, deviations)
        # This rank's clients' noises are drawn as their sum, since only that sum leaves it.
        own_variances = self._variances_needed(name, weights)[:, self.__own_clients].sum(axis=1)
        own = noised(sums, np.sqrt(own_variances)[:, None]).cpu().numpy()
        label = Label(f"{name}: the sum of a rank's clients' noisy sums", Content.NOISY)
        return bound * torch.from_numpy(self.world.aggregator.sum(label, own)).to(self.device)

    def noisy_mean_update(
        self,
        name: str,
        turn: int,
        updates: Callable[[list[int]], Iterable[Tensor]],
        bound: float,
        length: int,
    ) -> Tensor | None:
        """Return the noisy mean of the clipped `updates` of a Poisson sample of the clients.

        `updates` gets the numbers, among the `trusted_clients`, of those that this rank hosts.
        """
        assert self.protects_clients
        if not self.ledger.spend(name, turn, sampled=True):
            return None
        release = self.ledger[name]
        drawn = self.__own_clients[draw_sample(len(self.__own_clients), release.sampling_rate)]
        drawn = drawn[self.__rows[Side.TRAINING].sizes[drawn] > 0]
        total = torch.zeros(length, device=self.device)
        for update in updates(drawn.tolist()):
            total += clipped_sum([(update[None], None)], bound, total.new_ones(1))
        expected_count = release.sampling_rate * self.units.sum()
        return bound / expected_count * self._sum_with_noise_once(name, total, release.noise)

    def _spend(self, name: str, side: Side, turn: int = 0) -> bool:
        is_in_test_ledger = name in self.ledger.test_releases
        assert self.protects_clients or is_in_test_ledger == (side is Side.TEST)
        return self.ledger.spend(name, turn)

    def _variances_needed(self, name: str, weights: csr_array) -> csr_array:
        """Return the variance of the noise that each model's sum needs for each client's sake.

        A client that feeds several models divides its bound among them: model m gets √β_m of it,
        where the β are its weights over their sum. That makes one release of all its gradients.
        """
        sizes = abs(weights)  # a resumed run has its weights from a file
        by_client = self.ledger[name].noise ** 2 * sizes.sum(0) / self.units**2
        return csr_array(sizes.multiply(by_client[None]))

    def _sum_with_noise_once(self, name: str, own: Tensor, deviation: np.ndarray | float) -> Tensor:
        """Return the sum over the ranks, each of which adds an equal part of the noise."""
        partly_noisy = noised(own, deviation / math.sqrt(self.world.size)).cpu().numpy()
        label = Label(f"{name}: a rank's sum, with its part of the noise", Content.PARTLY_NOISY)
        return torch.from_numpy(self.world.aggregator.sum(label, partly_noisy)).to(self.device)

    def _clipped_sums(self, statistic: Statistic, width: int, bound: float, side: Side) -> Tensor:
        """Return the exact sum of each of this rank's clients, in units of `bound`."""
        rows = self.__rows[side]
        block_rows = max(1, BLOCK_VALUES // max(width, rows.example_size))
        sums = torch.zeros((len(self.__owners), width), dtype=torch.float64, device=self.device)
        blocks = rows.blocks(self.__own_clients, block_rows, apart=self.protects_clients)
        with self._secret_randomness():
            for block in blocks:
                shown = torch.zeros_like(block.clients) if self.protects_clients else block.clients
                values = statistic(block.x, block.y, shown).double()
                weights = block.shares * clipping_factors(values.square().sum(1), bound)
                clipped = (values * weights[:, None]).nan_to_num(0, 0, 0)
                sums.index_add_(0, block.clients, clipped)
        return sums[torch.from_numpy(self.__own_clients)]

    @contextmanager
    def _secret_randomness(self) -> Iterator[None]:
        """Keep a model's dropout from following the public seed.

        With a known stream, one more row would give every later row another mask.
        """
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(secrets.randbits(63))
            if gpus:
                torch.cuda.manual_seed(secrets.randbits(63))
            yield
