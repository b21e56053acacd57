"""The rows of a table that belong to some clients, before and after they are split."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from aclmpi.data.table.columns import ParsedTable
from aclmpi.data.table.sheets import Sheet


@dataclass(frozen=True, kw_only=True)
class ClientRows:
    """All the rows that some clients have in one table. A rank has one of these for each file."""

    table: ParsedTable
    rows: np.ndarray  # their places in the table
    clients: np.ndarray  # the number of each row's client

    @property
    def sheet(self) -> Sheet:
        return self.table.sheet

    def places_by_client(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each client's number, in ascending order, with the places of its rows in `rows`."""
        order = np.argsort(self.clients, kind="stable")
        clients, starts, sizes = np.unique(
            self.clients[order], return_index=True, return_counts=True
        )
        for client, start, size in zip(clients.tolist(), starts, sizes, strict=True):
            yield client, order[start : start + size]


@dataclass(frozen=True, kw_only=True)
class SplitRows(ClientRows):
    """Clients' rows, each with its target and its side of the split."""

    targets: np.ndarray
    is_training: np.ndarray
    split_keys: np.ndarray | None  # of each row's subject, if `data.subject` is set

    @property
    def training_rows(self) -> np.ndarray:
        """The places in the table of the rows that are for training."""
        return self.rows[self.is_training]

    def training_only(self) -> ClientRows:
        return ClientRows(
            table=self.table, rows=self.training_rows, clients=self.clients[self.is_training]
        )
