"""`data.evaluate: validation`: scoring a fifth of the training examples, and no test example."""

from dataclasses import replace

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import Client, LoadedClients, Reader
from aclmpi.data.partitioning.holdout import choose_validation_examples, validation_bound


def with_validation_data(
    loaded: LoadedClients, numbers: np.ndarray, config: DataConfig, seed: int
) -> LoadedClients:
    """Return the clients, which have these `numbers`, with validation data as their test data.

    Clients that are read later are split in the same way.
    """
    read_whole = loaded.read  # not `loaded` itself, which would keep its examples in memory
    read = Reader(
        lambda wanted: _split_all(read_whole(wanted), wanted, config, seed),
        seconds=read_whole.seconds,
    )
    clients = _split_all(loaded.clients, numbers, config, seed)
    return replace(loaded, clients=clients, read=read, validation=True)


def _split_all(
    clients: list[Client], numbers: np.ndarray, config: DataConfig, seed: int
) -> list[Client]:
    return [
        _split_one(client, number, config, seed)
        for client, number in zip(clients, numbers.tolist(), strict=True)
    ]


def _split_one(client: Client, number: int, config: DataConfig, seed: int) -> Client:
    """Return the client with some of its training examples, or subjects, as its test examples."""
    split_keys = client.split_keys
    if split_keys is None:
        held = choose_validation_examples(client.y_train, number, seed=seed)
        return Client.from_split(client.x_train, client.y_train, held)

    held = split_keys < validation_bound(config)
    if held.all():  # the client must keep something to train on
        held[:] = False
    split = Client.from_split(client.x_train, client.y_train, held)
    return replace(split, split_keys=split_keys[~held], test_split_keys=split_keys[held])
