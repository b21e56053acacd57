"""Which client has which architecture."""

from collections.abc import Sequence

import numpy as np

from aclmpi.config import Config, ModelConfig
from aclmpi.config.schema import ModelShare
from aclmpi.errors import InputError, listing, suggest
from aclmpi.models import is_built_in
from aclmpi.seeding import stream

UNASSIGNED = -1


def architectures(config: Config) -> list[ModelConfig]:
    """Return a run's architectures: the entries of `models`, or else the one `model`."""
    return list(config.models) or [config.model]


def channels_last(config: Config) -> bool:
    """Return whether images reach the networks with their channels last in memory.

    Built-in networks are faster in that layout, but a user's may call `view`, which fails in it.
    """
    return all(is_built_in(architecture) for architecture in architectures(config))


def assign(config: Config, names: list[str]) -> np.ndarray:
    """Return each client's place in `architectures`: as an entry names it, or else by lot."""
    if not config.models:
        return np.zeros(len(names), np.int64)
    places = _named_places(config.models, names)
    unassigned = np.flatnonzero(places == UNASSIGNED)
    if not len(unassigned):
        return places

    shares = np.array([_share_of(entry) for entry in config.models])
    if not shares.any():
        left_over = listing(names[client] for client in unassigned)
        raise InputError(
            f"models: no entry covers the clients {left_over}. "
            "List them, or add an entry without 'clients'."
        )
    # The shuffled clients stand evenly on a line from 0 to 1, which the shares divide.
    shuffled = stream(config.seed, "architectures").permutation(unassigned)
    positions = (np.arange(len(shuffled)) + 0.5) / len(shuffled)
    places[shuffled] = np.searchsorted(np.cumsum(shares) / shares.sum(), positions)
    return places


def _named_places(entries: Sequence[ModelShare], names: list[str]) -> np.ndarray:
    """Return, for each client, the place of the entry that names it, or UNASSIGNED."""
    places = np.full(len(names), UNASSIGNED)
    numbers = {name: number for number, name in enumerate(names)}
    for place, entry in enumerate(entries):
        for name in entry.clients:
            if name not in numbers:
                raise InputError(f"models: there is no client '{name}'. {suggest(name, names)}")
            if places[numbers[name]] not in (UNASSIGNED, place):
                raise InputError(f"models: client '{name}' is listed twice. Give it one model.")
            places[numbers[name]] = place
    return places


def _share_of(entry: ModelShare) -> float:
    """Return an entry's share of the clients that no entry names."""
    if entry.share:
        return entry.share
    return 0.0 if entry.clients else 1.0
