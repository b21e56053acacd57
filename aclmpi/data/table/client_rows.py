"""The rows of a table that belong to some clients, before and after they are split."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from aclmpi.data.names import column_key
from aclmpi.data.table.columns import ParsedTable
from aclmpi.data.table.sheets import Sheet


@dataclass(frozen=True, kw_only=True)
class ClientRows:
    """All the rows that some clients have in one table. A rank has one of these for each file."""

    table: ParsedTable
    client_of_row: np.ndarray  # the client's number, for every row of the file
    client_numbers: np.ndarray  # ascending. Under privacy, a client may have no row
    rows: np.ndarray  # the places in the table of these clients' rows
    # If the table is a share of its file: for each row of the share, its place in the file.
    share: np.ndarray | None = None

    @property
    def sheet(self) -> Sheet:
        return self.table.sheet

    @property
    def clients(self) -> np.ndarray:
        """The number of the client of each of `rows`."""
        return self.client_of_row[self.rows_in_file]

    @property
    def rows_in_file(self) -> np.ndarray:
        """The place of each of `rows` in `whole_file`."""
        return self.rows if self.share is None else self.share[self.rows]

    def whole_file(self) -> "ClientRows":
        """Return all rows of the file, also those of the clients that other ranks load.

        What is judged from these needs no message, and comes out the same on any rank count.
        """
        return ClientRows(
            table=self.table.whole,
            client_of_row=self.client_of_row,
            client_numbers=np.unique(self.client_of_row),
            rows=np.arange(len(self.client_of_row)),
        )

    def places_by_client(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each client's number, in ascending order, with the places of its rows in `rows`."""
        clients = self.clients
        order = np.argsort(clients, kind="stable")
        starts = np.searchsorted(clients[order], self.client_numbers, side="left")
        ends = np.searchsorted(clients[order], self.client_numbers, side="right")
        for number, start, end in zip(self.client_numbers.tolist(), starts, ends, strict=True):
            yield number, order[start:end]

    def rows_by_client(self) -> list[np.ndarray]:
        """Return the places in the table of each client's rows."""
        return [self.rows[places] for _, places in self.places_by_client()]

    def subjects_of(self, rows: np.ndarray) -> np.ndarray:
        """Return a number for each row's subject. Without `data.subject`, each row is its own."""
        subject = self.table.config.subject
        return self._subject_numbers[rows] if subject else rows

    @cached_property
    def _subject_numbers(self) -> np.ndarray:
        column = self.table.categories(column_key(self.table.config.subject or ""))
        return column.number_categories()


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
            table=self.table,
            client_of_row=self.client_of_row,
            client_numbers=self.client_numbers,
            rows=self.training_rows,
            share=self.share,
        )
