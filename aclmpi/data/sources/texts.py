"""For sources whose every input is one text: turning those into rows of numbers."""

from dataclasses import asdict, replace

import numpy as np

from aclmpi.data.clients import Client, LoadedClients, Reader, TextEncoder
from aclmpi.data.features.vocabulary import Vocabulary


def with_encoded_texts(loaded: LoadedClients, encoder: TextEncoder) -> LoadedClients:
    """Return the clients with numbers in place of their texts, and a reader that does the same."""
    read_texts = loaded.read
    read = Reader(
        lambda numbers: _encode_texts(read_texts(numbers), encoder), seconds=read_texts.seconds
    )
    vocabulary = {"text": asdict(encoder)} if isinstance(encoder, Vocabulary) else {}
    return replace(
        loaded,
        clients=_encode_texts(loaded.clients, encoder),
        read=read,
        scaled=True,
        reader=loaded.reader | vocabulary,
    )


def _encode_texts(clients: list[Client], encoder: TextEncoder) -> list[Client]:
    encoded = []
    for client in clients:
        x_train = encoder.encode(np.asarray(client.x_train))
        x_test = encoder.encode(np.asarray(client.x_test))
        encoded.append(replace(client, x_train=x_train, x_test=x_test))
    return encoded
