"""A rank's clients in batches of about one size, so that their curves are solved at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# A batch's clients are padded to one length. Each length is about this many times the last.
LENGTH_GROWTH = 1.2
# A batch has about so many values of the terms at most, which bounds the temporary arrays.
BATCH_VALUES = 2**21


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Clients of about one size."""

    clients: np.ndarray
    rows: np.ndarray  # (clients, length): places among the rank's rows, or −1 for padding
    terms: np.ndarray  # (clients, length, terms)
    has_own_weights: bool  # if not, all its rows stand as one client, whose weights stay 0

    def take(self, padded: np.ndarray) -> np.ndarray:
        """Return its rows' values, from those of all rows followed by one for the padding."""
        return padded[self.rows]


def make_batches(
    terms: np.ndarray, clients: np.ndarray, has_own_weights: np.ndarray
) -> list[Batch]:
    """Return the batches of some rows, in which each client's are adjacent.

    `terms` is (rows, terms), `clients` has each row's, and `has_own_weights` is by client.
    """
    batches = []
    for members, rows in _rows_by_length(clients, has_own_weights, width=terms.shape[1]):
        of_rows = terms[rows].astype(np.float64)
        batches.append(Batch(clients=members, rows=rows, terms=of_rows, has_own_weights=True))

    others = np.flatnonzero(~has_own_weights[clients])[None]
    if others.size:
        of_rows = terms[others].astype(np.float64)
        batches.append(
            Batch(clients=clients[others[:, 0]], rows=others, terms=of_rows, has_own_weights=False)
        )
    return batches


def _rows_by_length(
    clients: np.ndarray, has_own_weights: np.ndarray, *, width: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some clients that have own weights and about one size, and their padded rows."""
    present, starts, sizes = np.unique(clients, return_index=True, return_counts=True)
    classes = np.ceil(np.log(sizes) / np.log(LENGTH_GROWTH))
    is_wanted = has_own_weights[present]
    for size_class in np.unique(classes[is_wanted]):
        alike = np.flatnonzero(is_wanted & (classes == size_class))
        offsets = np.arange(sizes[alike].max())
        batch_count = 1 + len(alike) * len(offsets) * width // BATCH_VALUES
        for members in np.array_split(alike, min(batch_count, len(alike))):
            is_real = offsets < sizes[members, None]
            yield present[members], np.where(is_real, starts[members, None] + offsets, -1)
