"""The gate. A private run's training examples are in here, and nowhere else.

A caller says what to compute from one example. The vault clips that, sums it, writes to the
ledger, and adds the noise. Every public method is collective.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from aclmpi.distributed.world import World
from aclmpi.privacy.clipping import Factors, clipped_sum, scales
from aclmpi.privacy.ledger import Ledger

BLOCK_VALUES = 2**21

# From examples' inputs, targets and clients. Row i of the result may depend on example i alone.
Statistic = Callable[[Tensor, Tensor, Tensor], Tensor]


def noised(sums: Tensor, deviations: np.ndarray | float) -> Tensor:
    """The Gaussian mechanism. A generator without a seed takes the operating system's entropy."""
    noise = np.random.default_rng().standard_normal(sums.shape) * deviations
    return sums + torch.from_numpy(noise).to(sums.device, sums.dtype)


class Vault:
    def __init__(
        self,
        examples: tuple[np.ndarray, np.ndarray, np.ndarray],
        sizes: np.ndarray,
        owners: np.ndarray,
        ledger: Ledger,
        world: World,
        device: torch.device,
    ) -> None:
        """`examples` are this rank's inputs, targets, and shares, client after client. The shares
        of all that one protected unit has sum to 1 at most."""
        self.ledger, self.world, self.device, self.owners = ledger, world, device, owners
        self.by_client, self.mine = ledger.config.unit == "client", owners == world.rank
        self.units = np.ones(len(sizes)) if self.by_client else sizes.astype(float)  # estimated
        self.__x, self.__y, self.__shares = (torch.from_numpy(a).to(device) for a in examples)
        self.__clients = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes * self.mine))
        self._ends = np.cumsum(sizes * self.mine)
        self._starts = self._ends - sizes * self.mine

    def noisy_sum_by_client(
        self, name: str, statistic: Statistic, width: int, bound: float
    ) -> np.ndarray | None:
        """(clients, width): each client's noisy sum. None if an earlier attempt released it."""
        assert not self.by_client, "Nothing may be released of a single client."
        if not self.ledger.spend(name):
            return None
        own = noised(self._sums(statistic, width, bound), self.ledger[name].noise)
        return bound * self.world.allgather_rows(own.cpu().numpy(), self.owners)

    def noisy_mean(
        self, name: str, statistic: Statistic, width: int, bound: float
    ) -> tuple[np.ndarray, float] | None:
        """Over all protected units, with the deviation of its noise."""
        scale, noise = bound / self.units.sum(), self.ledger[name].noise
        if not self.by_client:
            sums = self.noisy_sum_by_client(name, statistic, width, bound)
            deviation = scale * noise * math.sqrt(len(self.units))
            return None if sums is None else (sums.sum(0) / self.units.sum(), deviation)
        if not self.ledger.spend(name):
            return None
        total = self._centrally(self._sums(statistic, width, bound).sum(0), noise)
        return scale * total.cpu().numpy(), scale * noise

    def deviations(
        self, name: str, weights: csr_array, clients: np.ndarray | None = None
    ) -> np.ndarray:
        """Of the noise in each row of `mixed`, in bounds; or of the part that `clients` add.

        A client that feeds several models divides its bound among them: model m gets √β_m of it,
        where the β are its weights over their sum. That makes one release of all its gradients.
        """
        variances = weights.sum(0) / self.units**2 * (1 if clients is None else clients)
        return self.ledger[name].noise * np.sqrt(weights @ variances)

    def noisy_gradients(
        self,
        name: str,
        turn: int,
        weights: csr_array,
        gradients: Callable[[int], Callable[[Tensor, Tensor, Tensor], Factors]],
        shape: tuple[int, int],
        bound: float,
    ) -> Tensor | None:
        """For each model, Σ_j weight_j × client j's noisy mean of `gradients(model)`. `shape` is
        the length of a gradient, and the examples to take at a time."""
        assert not self.by_client
        if not self.ledger.spend(name, turn):
            return None
        sums = torch.zeros((weights.shape[0], shape[0]), device=self.device)
        for model, total in enumerate(sums):
            span = slice(*weights.indptr[model : model + 2])
            feeders, each = weights.indices[span], torch.zeros(len(self.units), device=self.device)
            if self.mine[feeders].any():
                each[feeders] = torch.from_numpy(weights.data[span] / self.units[feeders]).to(each)
                compute = gradients(model)
                for x, y, clients, shares in self._blocks(feeders, shape[1]):
                    total += clipped_sum(compute(x, y, clients), bound, shares * each[clients])
        # This rank's clients' noises are drawn as their sum, since only that sum leaves it.
        sums = noised(sums, self.deviations(name, weights, self.mine)[:, None])
        return bound * torch.from_numpy(self.world.sum(sums.cpu().numpy())).to(self.device)

    def noisy_mean_update(
        self,
        name: str,
        turn: int,
        updates: Callable[[list[int]], Iterable[Tensor]],
        bound: float,
        length: int,
    ) -> Tensor | None:
        """The noisy mean of the `updates` of a Poisson sample of the clients."""
        assert self.by_client
        if not self.ledger.spend(name, turn):
            return None
        release, total = self.ledger[name], torch.zeros(length, device=self.device)
        drawn = np.random.default_rng().random(len(self.mine)) < release.sampling_rate
        for update in updates(np.flatnonzero(drawn & self.mine).tolist()):
            total += clipped_sum([(update[None], None)], bound, total.new_ones(1))
        expected = release.sampling_rate * len(self.mine)
        return bound / expected * self._centrally(total, release.noise)

    def _centrally(self, own: Tensor, noise: float) -> Tensor:
        total = torch.from_numpy(self.world.sum(own.cpu().numpy()))
        return self.world.on_root(lambda: noised(total, noise)).to(self.device)

    def _sums(self, statistic: Statistic, width: int, bound: float) -> Tensor:
        sums = torch.zeros((len(self.mine), width), dtype=torch.float64, device=self.device)
        length = max(1, BLOCK_VALUES // max(width, math.prod(self.__x.shape[1:])))
        for x, y, clients, shares in self._blocks(np.flatnonzero(self.mine), length):
            values = statistic(x, y, clients).double()
            kept = values * (shares * scales(values.square().sum(1), bound))[:, None]
            sums.index_add_(0, clients, kept.nan_to_num(0, 0, 0))
        return sums[torch.from_numpy(self.mine)]

    def _blocks(self, clients: np.ndarray, length: int) -> Iterator[tuple[Tensor, ...]]:
        sizes = (self._ends - self._starts)[clients]
        rows = np.arange(sizes.sum()) + np.repeat(self._ends[clients] - np.cumsum(sizes), sizes)
        for block in torch.from_numpy(rows).split(length) if len(rows) else ():
            whose, there = self.__clients[block].to(self.device), block.to(self.device)
            yield self.__x.index_select(0, there), self.__y[there], whose, self.__shares[there]
