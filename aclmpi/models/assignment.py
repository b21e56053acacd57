"""Which client has which architecture."""

import numpy as np

from aclmpi.config import Config, ModelConfig
from aclmpi.errors import InputError, listing, suggest
from aclmpi.models import is_built_in
from aclmpi.seeding import stream


def architectures(config: Config) -> list[ModelConfig]:
    return list(config.models) or [config.model]


def channels_last(config: Config) -> bool:
    """Built-in networks are faster on images in that layout; a user's may call `view`."""
    return all(map(is_built_in, architectures(config)))


def assign(config: Config, names: list[str]) -> np.ndarray:
    """Each client's place in `architectures`: as named, and the rest at random by share."""
    chosen = np.full(len(names), -1 if config.models else 0)
    numbers = {name: number for number, name in enumerate(names)}
    for place, entry in enumerate(config.models):
        for name in entry.clients:
            if name not in numbers:
                raise InputError(f"models: there is no client '{name}'. {suggest(name, names)}")
            if chosen[numbers[name]] not in (-1, place):
                raise InputError(f"models: client '{name}' is listed twice. Give it one model.")
            chosen[numbers[name]] = place
    rest = stream(config.seed, "architectures").permutation(np.flatnonzero(chosen < 0))
    if len(rest):
        shares = np.array([entry.share or float(not entry.clients) for entry in config.models])
        if not shares.any():
            raise InputError(
                f"models: no entry covers the clients {listing(names[i] for i in sorted(rest))}. "
                "List them, or add an entry without 'clients'."
            )
        chosen[rest] = np.searchsorted(
            np.cumsum(shares) / shares.sum(), (np.arange(len(rest)) + 0.5) / len(rest)
        )
    return chosen
