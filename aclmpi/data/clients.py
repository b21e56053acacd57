"""What a source returns, and the rules that all sources share."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.schema import Range, Schema
from aclmpi.errors import InputError
from aclmpi.models.backbones import Framing
from aclmpi.tasks.registry import inferred_task
from aclmpi.tasks.task import Task

MAX_CLIENTS = 20_000
VALIDATION_SHARE = 0.2


# Where a client's test examples came from: its number, a file, and the lines if it has any.
Tested = tuple[int, str, np.ndarray | None]


class TextEncoder(Protocol):
    @property
    def length(self) -> int: ...

    def encoded(self, texts: Collection[str]) -> np.ndarray: ...


class SourceOverrides(NamedTuple):
    """What a source is to use in place of its own choices."""

    text: TextEncoder | None = None
    framing: Framing | None = None  # of image files
    schema: Schema | None = None
    # Under privacy, the split does not look at the targets, and no features are cached.
    private: bool = False


class Client(NamedTuple):
    """Inputs are (n, features) or (n, height, width, channels); labels are as the user has them.

    A time to an event is a row of two: the time, and 1 if the event happened then.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    split_keys: np.ndarray | None = (
        None  # of the training examples' subjects; see table/subjects.py
    )
    test_split_keys: np.ndarray | None = None
    shares: np.ndarray | None = None  # of each training example in its subject's rows


@dataclass
class Reader:
    """Reads the clients with some numbers, in ascending order, with no help from other ranks."""

    read: Callable[[np.ndarray], list[Client]]
    seconds: float = 0.0

    def __call__(self, numbers: np.ndarray) -> list[Client]:
        began = time.perf_counter()
        clients = self.read(numbers)
        self.seconds += time.perf_counter() - began
        return clients


@dataclass(frozen=True)
class LoadedClients:
    """What a source returns. `clients` are this rank's, in the order of `names`.

    A source that gives `labels` has already replaced each label by its place among them.
    """

    names: list[str]
    owners: np.ndarray
    clients: list[Client]
    read: Reader
    movable: np.ndarray | bool  # whether every rank can read each client
    labels: list[Any] | None = None
    task: type[Task] = field(default_factory=lambda: inferred_task(from_numbers=False))
    true_groups: np.ndarray | None = None
    scaled: bool = False
    levels: Range | None = None  # of the inputs, where that is known without looking
    ends: Range | None = None  # of a number or a time to predict, from the schema
    validation: bool = False  # the source has already put validation data in place of test data
    reader: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tested: list[Tested] = field(default_factory=list)


def check_client_count(count: int) -> None:
    if count > MAX_CLIENTS:
        raise InputError(
            f"There are {count:,} clients and the limit is {MAX_CLIENTS:,}. "
            "Merge small clients, or run on a part of them."
        )


def in_order(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The examples by target, and at random among equals. Times go by event first."""
    order = rng.permutation(len(y))
    return order[np.lexsort(np.atleast_2d(y[order].T))]


def held_out(y: np.ndarray, share: float, rng: np.random.Generator, blind: bool) -> np.ndarray:
    """Which examples to hold out: `share` of them, rounded down, spread over the targets.
    If `blind`, at random: that spread would tell of the targets that stay."""
    order = rng.permutation(len(y)) if blind else in_order(y, rng)
    count = int(len(y) * share + 1e-9)
    held = np.zeros(len(y), bool)
    held[order[((np.arange(count) + rng.random()) * len(y) / max(count, 1)).astype(int)]] = True
    return held


def validation_bound(config: DataConfig) -> float:
    """Subjects with a lot below this are tested, or else held out for validation."""
    tested = 0 if config.test_column else config.test_share
    return tested + VALIDATION_SHARE * (1 - tested)
