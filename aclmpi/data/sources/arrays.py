"""`source: arrays`: a folder with a `<client>.npz` file for each client."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.budget import MemoryBudget
from aclmpi.data.clients import Client, LoadedClients, Reader, SourceOverrides
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.sources.declared import find_declared, infer_task, without_scaling
from aclmpi.data.sources.folders import ClientEntry, file_size, place_clients, visible_entries
from aclmpi.data.sources.numpy_files import (
    check_like_training,
    number_known_labels,
    parse_inputs,
    parse_targets,
    read_arrays,
)
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.tasks.task import Task

KEYS = ("x_train", "y_train", "x_test", "y_test")

GIVEN_SHAPES = Label("the shape of an example in the clients' files", Content.PUBLIC)


def load(config: DataConfig, seed: int, world: World, overrides: SourceOverrides) -> LoadedClients:
    """Read this rank's clients, whose files have the split. Every rank must call it."""
    assert config.path
    declared = find_declared(config, overrides.schema)
    placement = place_clients(config.path, _scan, "<client>.npz files", world)
    files = _ClientFiles(
        paths=placement.paths,
        task=declared.task,
        labels=declared.labels,
        private=overrides.private,
        as_given=overrides.as_given,
        budget=overrides.budget,
    )
    read = Reader(files.read_clients)
    with world.agreement():
        clients = read(placement.mine)

    task = declared.task or infer_task(clients, world)
    given_shapes = set().union(*world.aggregator.collect(GIVEN_SHAPES, sorted(files.given_shapes)))
    loaded = LoadedClients(
        names=placement.names,
        owners=placement.owners,
        clients=clients,
        read=read,
        movable=placement.movable,
        labels=declared.labels,
        task=task,
        levels=declared.levels,
        ends=declared.ends,
        # An exported model takes its inputs with their axes as the user has them.
        reader={"given_shape": list(min(given_shapes))},
    )
    return loaded if config.scale else without_scaling(loaded, world, as_given=overrides.as_given)


def read_new(
    path: Path, config: DataConfig, encoding: Encoding, labelled: bool, overrides: SourceOverrides
) -> NewData:
    """Read the examples of one NumPy file."""
    x, y = choose_new_arrays(path, labelled=labelled)
    x = parse_inputs(x, where=f"{path}: x", as_given=encoding.as_given)
    check_like_training(x, encoding, where=path)
    if y is not None:
        y = parse_targets(y, len(x), type(encoding.task), where=f"{path}: y")
        if encoding.labels:
            y = number_known_labels(y, encoding.labels, path)
    return NewData(x=x, y=y, kind="row", ids=list(range(len(x))))


def choose_new_arrays(path: Path, *, labelled: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a file's `x` and `y`; or else its training part if `labelled`, or its test inputs."""
    arrays = read_arrays(path)
    if "x" in arrays:
        x_key, y_key = "x", "y"
    elif labelled:
        x_key, y_key = "x_train", "y_train"
    else:
        x_key, y_key = "x_test", "y_test"
    needed = [x_key, y_key] if labelled else [x_key]
    missing = [key for key in needed if key not in arrays]
    if missing:
        raise InputError(f"{path} lacks {listing(missing)}. Save an .npz with {listing(needed)}.")
    return arrays[x_key], arrays[y_key] if labelled else None


@dataclass(frozen=True, kw_only=True)
class _ClientFiles:
    """The clients' files that this rank sees, and how their targets are to be read."""

    paths: dict[int, Path]  # by client number
    task: type[Task] | None
    labels: list[Any] | None  # by which to number the targets, if a schema lists them
    private: bool
    as_given: bool
    budget: MemoryBudget
    # Of the examples read so far, before their axes were reordered.
    given_shapes: set[tuple[int, ...]] = field(default_factory=set)

    def read_clients(self, numbers: np.ndarray) -> list[Client]:
        """Read and check the files of the clients with these numbers."""
        return [self._read_client(self.paths[number]) for number in numbers]

    def _read_client(self, path: Path) -> Client:
        arrays = read_arrays(path, self.budget)
        client = _parse_client(
            arrays, path, self.task, private=self.private, as_given=self.as_given
        )
        self.given_shapes.add(arrays["x_train"].shape[1:])
        hold = self.budget.hold
        client = replace(client, x_train=hold(client.x_train), x_test=hold(client.x_test))
        if self.labels is None:
            return client
        return replace(
            client,
            y_train=number_known_labels(client.y_train, self.labels, path),
            y_test=number_known_labels(client.y_test, self.labels, path),
        )


def _scan(folder: Path) -> list[ClientEntry]:
    files = [path for path in visible_entries(folder) if path.suffix.lower() == ".npz"]
    return [ClientEntry(name=path.stem, path=path, size=file_size(path)) for path in files]


def _parse_client(
    arrays: dict[str, np.ndarray],
    path: Path,
    task: type[Task] | None,
    *,
    private: bool,
    as_given: bool,
) -> Client:
    """Check a file's four arrays. The two for testing may be empty.

    In a `private` run so may the others, or failing would tell that a client has no rows.
    """
    missing = [key for key in KEYS if key not in arrays]
    if missing:
        raise InputError(f"{path} lacks {listing(missing)}. Save {listing(KEYS)} in it.")
    x_train = parse_inputs(
        arrays["x_train"], where=f"{path}: x_train", may_be_empty=private, as_given=as_given
    )
    y_train = parse_targets(arrays["y_train"], len(x_train), task, where=f"{path}: y_train")
    if arrays["x_test"].size == 0 and arrays["y_test"].size == 0:
        return Client(x_train=x_train, y_train=y_train, x_test=x_train[:0], y_test=y_train[:0])

    x_test = parse_inputs(arrays["x_test"], where=f"{path}: x_test", as_given=as_given)
    y_test = parse_targets(arrays["y_test"], len(x_test), task, where=f"{path}: y_test")
    if x_test.shape[1:] != x_train.shape[1:]:
        raise InputError(
            f"{path}: x_train has the shape {arrays['x_train'].shape} and x_test "
            f"{arrays['x_test'].shape}. Give their examples one shape."
        )
    return Client(x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
