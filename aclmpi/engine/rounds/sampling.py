"""Which clients take part in a round, and on which rank of its team each trains."""

import numpy as np

from aclmpi.distributed.placement import balance, place
from aclmpi.seeding import stream


class ClientSampler:
    """Draws a round's clients, each with the same chance, and alike for any number of ranks.

    The draw is stratified by where 2, 4 and 8 ranks would place them, so few need to move.
    """

    def __init__(self, sizes: np.ndarray, share: float, seed: int) -> None:
        self.size, self.seed = len(sizes), seed
        self.count = self.count_of(len(sizes), share)
        self.strata = [place(sizes, ranks) for ranks in (8, 4, 2) if 2 * ranks <= self.count]

    @staticmethod
    def count_of(clients: int, share: float) -> int:
        return max(1, round(share * clients))

    def draw(self, number: int) -> np.ndarray:
        rng = stream(self.seed, "round", number)
        order = np.lexsort([rng.random(self.size), *self.strata])
        comb = (rng.integers(self.size) + np.arange(self.count) * self.size) // self.count
        return np.sort(order[comb])

    def never_drawn(self, rounds: int) -> int:
        return self.size - len(np.unique([self.draw(number) for number in range(rounds)]))


class Hosting:
    """Each client's place in a team: its home, and where it trains in a round.

    With `holders`, those are the only ranks with its data. Otherwise every rank has all of it,
    and `effort`, the time that each client takes, is evened out in every round.
    """

    def __init__(
        self, sizes: np.ndarray, ranks: int, holders: np.ndarray | None, effort: np.ndarray
    ) -> None:
        self.sizes, self.ranks, self.effort, self.pinned = sizes, ranks, effort, holders is not None
        self.homes = place(sizes, ranks) if holders is None else holders

    def places(self, drawn: np.ndarray) -> np.ndarray:
        homes = self.homes[drawn]
        return homes if self.pinned else balance(self.effort[drawn], homes, self.ranks)
