"""Random streams keyed by what they are for, never by rank."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return the stream for `purpose`, and for the client, model or step that `keys` name."""
    key = (zlib.crc32(purpose.encode()), *map(int, keys))
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def torch_seed(seed: int, purpose: str, *keys: int) -> int:
    """Return a seed for PyTorch, from the stream with these keys."""
    return int(stream(seed, purpose, *keys).integers(2**63))
