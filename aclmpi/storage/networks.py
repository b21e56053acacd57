"""What a run stores once for each network that is not built in, beside its models' files.

An architecture is named by its place in the config's list. models/frozen-PLACE.safetensors has
its frozen tensors, and models/constants.safetensors has these keys:

    PLACE/                  empty; says that the architecture's constants are stored
    PLACE/NAME              a constant: a tensor that `state_dict` leaves out
    frozen/PLACE            empty; says that the architecture has a file of frozen tensors
    fingerprint/METHOD/N    the outputs of a model for made-up inputs
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from aclmpi.storage import layout
from aclmpi.storage.tensors import read_tensors, write_tensors

Tensors = dict[str, Tensor]


class NetworkFiles:
    """The constants, frozen tensors and fingerprints in one run folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / layout.CONSTANTS

    def has_architecture(self, place: int) -> bool:
        """Return whether this architecture's constants are stored."""
        return f"{place}/" in self._entries

    def has_frozen(self, place: int) -> bool:
        """Return whether this architecture's frozen tensors were stored in a file of their own."""
        return f"frozen/{place}" in self._entries or self._frozen_path(place).exists()

    def constants(self, place: int) -> Tensors:
        """Return the tensors of an architecture that its `state_dict` leaves out."""
        prefix = f"{place}/"
        return {
            key.removeprefix(prefix): tensor
            for key, tensor in self._entries.items()
            if key.startswith(prefix) and key != prefix
        }

    def frozen(self, place: int) -> Tensors:
        """Return the part of an architecture's `state_dict` that its models' files leave out.

        A model's whole state is `frozen(place) | state`: what its own file has takes precedence.
        """
        if not self.has_frozen(place):
            return {}
        return read_tensors(self._frozen_path(place))

    def fingerprint(self, method: str, number: int) -> Tensor | None:
        """Return how a model answered when it was scored, or None if that was not recorded."""
        return self._entries.get(f"fingerprint/{method}/{number}")

    def write_constants(self, place: int, constants: Tensors) -> None:
        """Store an architecture's constants, of which there may be none."""
        entries = {f"{place}/{name}": tensor for name, tensor in constants.items()}
        self._add({f"{place}/": torch.zeros(0)} | entries)

    def write_frozen(self, place: int, frozen: Tensors) -> None:
        """Store an architecture's frozen tensors, with a mark by which their loss is noticed."""
        write_tensors(self._frozen_path(place), frozen)
        self._add({f"frozen/{place}": torch.zeros(0)})

    def write_fingerprints(self, fingerprints: Mapping[tuple[str, int], Tensor]) -> None:
        """Store models' outputs for made-up inputs, by method and model number."""
        entries = {
            f"fingerprint/{method}/{number}": outputs
            for (method, number), outputs in fingerprints.items()
        }
        self._add(entries)

    @cached_property
    def _entries(self) -> Tensors:
        return read_tensors(self._path) if self._path.exists() else {}

    def _add(self, entries: Tensors) -> None:
        self._entries.update(entries)
        write_tensors(self._path, self._entries)

    def _frozen_path(self, place: int) -> Path:
        return self._folder / layout.MODELS / f"frozen-{place}.safetensors"
