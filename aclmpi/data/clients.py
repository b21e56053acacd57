"""The contract between a source and the rest of the program.

A source is a module with the two functions of `SourceModule`, and a line in `config/sources.py`.
"""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.budget import MemoryBudget
from aclmpi.data.checking.rows import ReadRows
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.partitioning.cross_validation import Fold
from aclmpi.data.schema import Range, Schema
from aclmpi.data.spool import Inputs
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.models.backbones import Framing
from aclmpi.tasks.registry import inferred_task
from aclmpi.tasks.task import Task

if TYPE_CHECKING:
    from aclmpi.data.sources.datasets.opening import GivenData

MAX_CLIENTS = 1_000_000


class Dataset(Protocol):
    """Examples in Python, by position."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


# Further examples for a finished run. Only a run that was trained on a Dataset takes one.
NewInput = Path | Dataset


class TextEncoder(Protocol):
    """Turns texts into rows of numbers, as a vocabulary or a backbone does."""

    @property
    def length(self) -> int:
        """The length of a row."""

    def encode(self, texts: Collection[str]) -> np.ndarray:
        """Return a float32 row for each text."""


@dataclass(frozen=True, kw_only=True)
class SourceOverrides:
    """What a run asks a source to use in place of its own choices."""

    datasets: "GivenData | None" = None  # in place of files
    as_given: bool = False  # whether arrays keep their axes and their type, for the user's network
    text: TextEncoder | None = None  # in place of a vocabulary
    framing: Framing | None = None  # of image files, in place of stretching to `data.image_size`
    schema: Schema | None = None  # in place of classes and ranges that are read from the data
    # Under privacy, how a row is read and split must depend on no other row, nor on its position.
    private: bool = False
    # Under privacy or disclosure, nothing about a single row may be sent, or put in a note.
    guards_rows: bool = False
    # In place of the source's own split. Only a source that learns from its training examples,
    # such as a vocabulary, need apply it, and then says so by `LoadedClients.follows_fold`.
    fold: Fold | None = None
    # A source that takes `data.memory` passes all the inputs that it reads through this.
    budget: MemoryBudget = field(default_factory=MemoryBudget)


@dataclass(frozen=True, kw_only=True)
class Client:
    """One client's examples, as its source has them.

    Inputs are (n, features) or (n, height, width, channels). Targets are as the user has them; a
    time to an event is a row of two: the time, and 1 if the event happened then.
    """

    x_train: Inputs
    y_train: np.ndarray
    x_test: Inputs
    y_test: np.ndarray
    # With `data.subject`, a number for each example that all of a subject's examples share, by
    # which every split keeps them together. See table/subjects.py.
    split_keys: np.ndarray | None = None
    test_split_keys: np.ndarray | None = None
    # Each example's share in its subject's rows.
    shares: np.ndarray | None = None
    test_shares: np.ndarray | None = None

    @classmethod
    def from_split(cls, x: Inputs, y: np.ndarray, is_test: np.ndarray) -> "Client":
        """Return the client that is tested on the masked examples, and trains on the others."""
        return cls(x_train=x[~is_test], y_train=y[~is_test], x_test=x[is_test], y_test=y[is_test])


class TestOrigin(NamedTuple):
    """Where some of a client's test examples came from."""

    client: int
    file: str
    lines: np.ndarray | None  # None if the whole file is one example


@dataclass
class Reader:
    """Reads the clients with some ascending numbers, with no help from other ranks.

    It adds up the time that this takes, from which the scheduler estimates what moving costs.
    """

    read: Callable[[np.ndarray], list[Client]]
    seconds: float = 0.0

    def __call__(self, numbers: np.ndarray) -> list[Client]:
        began = time.perf_counter()
        clients = self.read(numbers)
        self.seconds += time.perf_counter() - began
        return clients


def _classification() -> type[Task]:
    return inferred_task(from_numbers=False)


@dataclass(frozen=True, kw_only=True)
class LoadedClients:
    """What a source returns: what all ranks know of the clients, and this rank's examples."""

    names: list[str]  # of all clients; a client's number is its place here
    owners: np.ndarray  # the rank that loaded each client
    clients: list[Client]  # this rank's, in ascending order
    read: Reader  # reads other clients too, should the schedule move them here
    movable: np.ndarray | bool  # whether every rank can read each client, or all of them
    # The classes. A source that gives them has already replaced each label by its place here.
    labels: list[Any] | None = None
    task: type[Task] = field(default_factory=_classification)
    is_dealt: bool = False  # whether the user's own data was dealt out, as a public set is
    true_groups: np.ndarray | None = None  # each client's planted group, in a simulation
    scaled: bool = False  # whether the inputs need no standardising
    levels: Range | None = None  # the inputs' range, where it is known without looking
    ends: Range | None = None  # the range of a number or a time to predict, from the schema
    validation: bool = False  # whether validation data already stands in for the test data
    follows_fold: bool = False  # whether the split is already that of `SourceOverrides.fold`
    # What `read_new` will need in order to read further files in the same way. It is stored.
    reader: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # the same on every rank, and stored
    # Notes that tell of guarded rows. This rank prints them, and they are never sent or stored.
    local_notes: list[str] = field(default_factory=list)
    # Of the secret by which this rank drew a private split. None where the split is given.
    split_fingerprint: str | None = None
    tested: list[TestOrigin] = field(default_factory=list)  # of this rank's test examples
    read_rows: ReadRows | None = None  # for the check, where examples do not show the columns
    held_bytes: float = math.inf  # the most of its inputs that this rank keeps in memory

    def numbers_on(self, rank: int) -> np.ndarray:
        """Return the numbers of the clients that a rank has loaded."""
        return np.flatnonzero(self.owners == rank)

    def with_note(self, note: str) -> "LoadedClients":
        """Return these clients with one more note, after the others."""
        return replace(self, notes=[*self.notes, note])


class SourceModule(Protocol):
    """The functions of a source's module."""

    def load(
        self, config: DataConfig, seed: int, world: World, overrides: SourceOverrides, /
    ) -> LoadedClients:
        """Give each client to a rank, and read this rank's. Every rank must call it."""

    def read_new(
        self,
        path: Path,
        config: DataConfig,
        encoding: Encoding,
        labelled: bool,
        overrides: SourceOverrides,
        /,
    ) -> NewData:
        """Read further examples as a run read its own; with their targets if `labelled`."""


def check_client_count(count: int) -> None:
    """Refuse more clients than a run can plan for."""
    if count > MAX_CLIENTS:
        raise InputError(
            f"There are {count:,} clients and the limit is {MAX_CLIENTS:,}. "
            "Merge small clients, or run on a part of them."
        )
