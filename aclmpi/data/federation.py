"""What every rank knows of all clients, and the examples of its own."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import (
    VALIDATION_SHARE,
    Client,
    LoadedClients,
    Tested,
    held_out,
    validation_bound,
)
from aclmpi.data.features.drift import sample_rows, usual_ranges
from aclmpi.data.features.encoding import Encoding
from aclmpi.data.partitioning.folds import FOLDS, dealt_to_folds
from aclmpi.distributed.moments import pooled_moments
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.seeding import stream
from aclmpi.tasks.classification import MAX_CLASSES


class Examples(NamedTuple):
    """A rank's examples, client after client. Those of its s-th client start at `starts[s]`."""

    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    folds: np.ndarray  # of training examples

    def of(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(self.starts[slot], self.starts[slot + 1])
        return self.x[rows], self.y[rows]

    def then(self, other: "Examples") -> "Examples":
        filled = [x for x in (self.x, other.x) if len(x)]  # an empty one may be of a wider type
        return Examples(
            np.concatenate(filled or [self.x]),
            np.concatenate([self.y, other.y]),
            np.concatenate([self.starts, self.starts[-1] + other.starts[1:]]),
            np.concatenate([self.folds, other.folds]),
        )


@dataclass
class Federation:
    names: list[str]
    owners: np.ndarray  # the rank that loaded each client
    movable: np.ndarray  # whether the other ranks may read it too
    mine: np.ndarray  # the clients that this rank holds; a place in this list is a "slot"
    train: Examples
    test: Examples
    split_keys: list[np.ndarray | None]  # of the clients that this rank loaded
    test_split_keys: list[np.ndarray | None]
    label_counts: np.ndarray  # (clients, classes or strata), of training examples
    fold_counts: np.ndarray  # (clients, FOLDS + 1)
    sizes: np.ndarray
    test_sizes: np.ndarray
    example_bytes: int
    digests: list[str]
    encoding: Encoding
    usual: dict[str, list[float]]  # see drift.py
    true_groups: np.ndarray | None
    notes: list[str]
    tested: list[Tested]  # of this rank's clients
    read: Callable[[np.ndarray], tuple[Examples, Examples]] | None
    read_seconds: float  # that this rank took to read its own clients
    public: np.ndarray | None = None  # inputs that belong to no client, for FedHeNN's alignment

    def borrow(self, clients: np.ndarray) -> None:
        """Hold these clients too, read from the source. Planning must be over."""
        if not len(new := np.setdiff1d(clients, self.mine)):
            return
        assert self.read and self.movable[new].all()
        train, test = self.read(new)
        for slot, client in enumerate(new):
            if _digest(*train.of(slot), *test.of(slot)).tobytes().hex() != self.digests[client]:
                raise InputError(
                    f"Two ranks read different data for client '{self.names[client]}': the hosts' "
                    "copies differ, or a file changed. Copy the same files to all hosts, or set "
                    "train.placement=fixed."
                )
        self.mine = np.concatenate([self.mine, new])
        self.train, self.test = self.train.then(train), self.test.then(test)

    def record(self) -> dict[str, Any]:
        """What a run stores of its data: enough to use its models, and to know the data again."""
        return {
            "clients": self.names,
            "label_counts": self.label_counts.tolist(),
            "test_sizes": self.test_sizes.tolist(),
            "digests": self.digests,
            "public": None if self.public is None else _digest(self.public).tobytes().hex(),
            "encoding": asdict(self.encoding),
            "usual": self.usual,
        }


def federate(
    held: LoadedClients, config: DataConfig, seed: int, world: World, fixed: bool
) -> Federation:
    """Collective: agree on shapes, labels and scaling, from each client's summary."""
    mine, source = np.flatnonzero(held.owners == world.rank), held.read
    validates = config.evaluate == "validation" and not held.validation

    def split(numbers: np.ndarray, clients: list[Client]) -> list[Client]:
        if not validates:
            return clients
        return [
            _validating(c, config, seed, i) for i, c in zip(numbers.tolist(), clients, strict=True)
        ]

    def coded(numbers: np.ndarray, clients: list[Client]) -> tuple[Examples, Examples]:
        folds = [
            dealt_to_folds(c.y_train, c.split_keys, stream(seed, "folds", i))
            for i, c in zip(numbers.tolist(), clients, strict=True)
        ]
        return (
            examples_joined([(c.x_train, c.y_train) for c in clients], shape, code, folds),
            examples_joined([(c.x_test, c.y_test) for c in clients], shape, code, []),
        )

    def code(y: list[np.ndarray]) -> np.ndarray:
        joined = np.concatenate(y) if y else np.zeros(0)
        return task.encode(numbered(joined, labels) if labels and not held.labels else joined)

    def read(numbers: np.ndarray) -> tuple[Examples, Examples]:
        return coded(numbers, split(numbers, source(numbers)))

    clients = split(mine, held.clients)
    shape = common_shape(clients, [held.names[i] for i in mine], world)
    labels = []
    if held.task.has_classes:
        labels = held.labels or common_labels(clients, world)
    task = held.task.fit([client.y_train for client in clients], labels, world)
    train, test = coded(mine, clients)

    def everyones(rows: list[Any], width: int, dtype: Any) -> np.ndarray:
        return world.allgather_rows(np.array(rows, dtype).reshape(-1, width), held.owners)

    slots = range(len(mine))

    def counted(values: np.ndarray, count: int) -> np.ndarray:
        parts = np.split(values, train.starts[1:])[:-1]
        return everyones([np.bincount(part, minlength=count) for part in parts], count, np.int64)

    label_counts = counted(task.strata(train.y), task.stratum_count)
    test_sizes = world.allgather_rows(np.diff(test.starts), held.owners)
    # A backbone's features are rounded otherwise on another machine; their means are compared.
    exact = shape[0] - held.reader.get("backbone", {}).get("width", 0)
    parts = ((train.of(slot), test.of(slot)) for slot in slots)
    hashed = [_digest(a[:, :exact], b, c[:, :exact], d) for (a, b), (c, d) in parts]
    digests = everyones(hashed, 8, np.uint8)
    check_inputs(config, shape, test_sizes)

    mean, std = np.zeros(shape[-1]), np.ones(shape[-1])
    if not held.scaled:
        mean, std = pooled_moments(train.x.reshape(-1, shape[-1]), world).as_float32()
    notes = list(held.notes)
    if untested := [held.names[i] for i in np.flatnonzero(test_sizes == 0)]:
        notes.append(f"Trained but not scored, for want of test examples: {listing(untested)}.")
    if _all_alike(train.x, world):
        notes.append(
            "Every training example has the same inputs, so they say nothing: only how often each "
            "target occurs can be learnt."
        )
    moments = mean.tolist(), std.tolist()
    target = task.stored()
    encoding = Encoding(config.source, labels, [*shape], *moments, config.crop, held.reader, target)
    sample = train.x[sample_rows(train.starts, int(label_counts.sum()))]
    return Federation(
        names=held.names,
        owners=held.owners,
        movable=np.full(len(held.names), not fixed) & held.movable,
        mine=mine,
        train=train,
        test=test,
        split_keys=[client.split_keys for client in clients],
        test_split_keys=[client.test_split_keys for client in clients],
        label_counts=label_counts,
        fold_counts=counted(train.folds, FOLDS + 1),
        sizes=label_counts.sum(1),
        test_sizes=test_sizes,
        example_bytes=max(world.allgather(train.x[:1].nbytes)) + 16,  # with its label and client
        digests=[row.tobytes().hex() for row in digests],
        encoding=encoding,
        usual=usual_ranges(sample, encoding, world),
        true_groups=held.true_groups,
        notes=notes,
        tested=held.tested if config.evaluate == "test" else [],
        read=None if fixed or world.size == 1 else read,
        read_seconds=source.seconds,
    )


def _validating(client: Client, config: DataConfig, seed: int, number: int) -> Client:
    """The client with a fifth of its training examples in place of its test examples."""
    x, y = client.x_train, client.y_train
    if client.split_keys is None:
        held = held_out(y, VALIDATION_SHARE, stream(seed, "validation", number), False)
        return Client(x[~held], y[~held], x[held], y[held])
    held = client.split_keys < validation_bound(config)
    held &= not held.all()
    return Client(
        x[~held], y[~held], x[held], y[held], client.split_keys[~held], client.split_keys[held]
    )


def check_inputs(config: DataConfig, shape: tuple[int, ...], test_sizes: np.ndarray) -> None:
    if not test_sizes.any():
        raise InputError(
            "No client has enough examples to keep some for testing, so nothing could be scored. "
            "Add examples, or merge small clients."
        )
    if config.crop and (len(shape) == 1 or config.crop > min(shape[:2])):
        raise InputError(
            f"data.crop is {config.crop}, but the inputs have the shape {shape}. "
            "Crop only images, and to no more than their size."
        )


def common_shape(clients: list[Client], names: list[str], world: World) -> tuple[int, ...]:
    seen = {c.x_train.shape[1:]: name for c, name in zip(clients, names, strict=True)}
    shapes = {shape: name for part in world.allgather(seen) for shape, name in part.items()}
    if len(shapes) > 1:
        found = listing(f"'{name}' has {shape}" for shape, name in shapes.items())
        raise InputError(f"The clients' inputs differ in shape: {found}. Give them all one shape.")
    return next(iter(shapes))


def common_labels(clients: list[Client], world: World) -> list[Any]:
    seen = set()
    for client in clients:
        seen.update(np.unique(client.y_train)[: MAX_CLASSES + 1].tolist())
        seen.update(np.unique(client.y_test)[: MAX_CLASSES + 1].tolist())
    labels = set().union(*world.allgather(seen))
    if len({isinstance(label, str) for label in labels}) > 1:
        raise InputError("Some clients' labels are text and others' numbers. Use one kind.")
    return sorted(labels)


def examples_joined(
    parts: list[tuple[np.ndarray, np.ndarray]],
    shape: tuple[int, ...],
    code: Callable[[list[np.ndarray]], np.ndarray],
    folds: list[np.ndarray],
) -> Examples:
    starts = np.cumsum([0] + [len(y) for _, y in parts])
    inputs = [x for x, _ in parts if len(x)] or [np.zeros((0, *shape), np.float32)]
    return Examples(
        np.concatenate(inputs),
        code([y for _, y in parts if len(y)]),
        starts,
        np.concatenate([np.zeros(0, np.int8), *folds]),
    )


def numbered(y: np.ndarray, labels: list[Any]) -> np.ndarray:
    values, inverse = np.unique(y, return_inverse=True)
    number = {label: i for i, label in enumerate(labels)}
    return np.array([number.get(value, -1) for value in values.tolist()], np.int64)[inverse]


def _digest(*arrays: np.ndarray) -> np.ndarray:
    digest = hashlib.sha256()
    for array in arrays:
        # One type for all, since a rank stores its clients in the widest type among them.
        for start in range(0, len(array), 1024):
            digest.update(array[start : start + 1024].astype(np.float32).tobytes())
    return np.frombuffer(digest.digest()[:8], np.uint8)


def _all_alike(x: np.ndarray, world: World) -> bool:
    own = {_digest(x[:1]).tobytes()} if len(x) else set()
    varied = any((x[start : start + 256] != x[0]).any() for start in range(0, len(x), 256))
    anywhere, firsts = zip(*world.allgather((varied, set() if varied else own)), strict=True)
    return not any(anywhere) and len(set().union(*firsts)) == 1
