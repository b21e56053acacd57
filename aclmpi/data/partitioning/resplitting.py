"""Splitting loaded clients by a fold, in place of the split that their source gave them."""

from dataclasses import replace

import numpy as np

from aclmpi.data.clients import Client, LoadedClients, Reader
from aclmpi.data.partitioning.cross_validation import Fold
from aclmpi.data.spool import concatenate_inputs


def split_by_fold(
    loaded: LoadedClients, fold: Fold, rank: int, *, uses_test_examples: bool = True
) -> LoadedClients:
    """Return the clients with the examples that `fold` holds out as their test examples.

    Clients that are read later are split in the same way. Without `uses_test_examples`, those
    that the source has for testing are dropped, and the fold divides only the others.
    """
    names = loaded.names
    read_as_given = loaded.read  # not `loaded` itself, which would keep its examples in memory

    def split(clients: list[Client], numbers: np.ndarray) -> list[Client]:
        split_clients = []
        for client, number in zip(clients, numbers.tolist(), strict=True):
            x, y = client.x_train, client.y_train
            if uses_test_examples and len(client.y_test):
                x = concatenate_inputs([x, client.x_test])
                y = np.concatenate([y, client.y_test])
            is_held_out = fold.holds_out(number, names[number], y, None)
            split_clients.append(Client.from_split(x, y, is_held_out))
        return split_clients

    read = Reader(lambda wanted: split(read_as_given(wanted), wanted), read_as_given.seconds)
    clients = split(loaded.clients, loaded.numbers_on(rank))
    return replace(loaded, clients=clients, read=read, tested=[], follows_fold=True)
