"""What all clients' examples must have in common: one shape, and one list of classes."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import Client, LoadedClients
from aclmpi.data.examples import Examples, concatenate_examples
from aclmpi.data.features.vocabulary import name_frequent
from aclmpi.data.spool import Inputs
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.tasks.classification import MAX_CLASSES

INPUT_SHAPES = Label("the shape of a client's examples", Content.PUBLIC)
CLIENT_SIZES = Label("each client's exact number of training or test examples", Content.SIZES)


@dataclass(frozen=True, kw_only=True)
class CommonFormat:
    """The form in which every rank holds its examples."""

    shape: tuple[int, ...]  # of one example's inputs
    target_shape: tuple[int, ...]
    labels: list[Any]  # the classes; empty for a task that has none
    numbered_by_source: bool  # whether each label is already its place among the classes

    def join_clients(self, clients: list[Client]) -> tuple[Examples, Examples]:
        """Return the clients' training examples and their test examples.

        Labels become their places among the classes. Other targets are yet to be encoded.
        """
        train = self._join([own.x_train for own in clients], [own.y_train for own in clients])
        return train, self.join_test_examples(clients)

    def join_test_examples(self, clients: list[Client]) -> Examples:
        """Return the second part of `join_clients` alone."""
        return self._join([own.x_test for own in clients], [own.y_test for own in clients])

    def _join(self, inputs: list[Inputs], targets: list[np.ndarray]) -> Examples:
        examples = concatenate_examples(
            inputs, targets, input_shape=self.shape, target_shape=self.target_shape
        )
        if self.labels and not self.numbered_by_source:
            return examples._replace(y=number_labels(examples.y, self.labels))
        return examples


def agree_on_format(loaded: LoadedClients, world: World) -> CommonFormat:
    """Return the shape and the classes of all ranks' clients. Every rank must call it."""
    own_names = [loaded.names[number] for number in loaded.numbers_on(world.rank)]
    shape = _agree_on_shape(loaded.clients, own_names, world)
    labels = []
    if loaded.task.has_classes:
        labels = loaded.labels or _agree_on_labels(loaded.clients, world)
    return CommonFormat(
        shape=shape,
        target_shape=loaded.task.target_shape(),
        labels=labels,
        numbered_by_source=bool(loaded.labels),
    )


def collect_sizes(examples: Examples, owners: np.ndarray, world: World) -> np.ndarray:
    """Return every client's exact number of these examples. Every rank must call it."""
    return world.aggregator.by_client(CLIENT_SIZES, examples.sizes, owners)


def check_inputs(config: DataConfig, shape: tuple[int, ...], test_sizes: np.ndarray) -> None:
    """Refuse data of which nothing could be scored, or that `data.crop` does not fit."""
    if config.test_share > 0 and not test_sizes.any():
        raise InputError(
            "No client has enough examples to keep some for testing, so nothing could be scored. "
            "Add examples, merge small clients, or set data.test_share to 0."
        )
    check_crop(config, shape)


def check_crop(config: DataConfig, shape: tuple[int, ...]) -> None:
    """Refuse a `data.crop` that does not fit inputs of this shape."""
    if config.crop and (len(shape) == 1 or config.crop > min(shape[:2])):
        raise InputError(
            f"data.crop is {config.crop}, but the inputs have the shape {shape}. "
            "Crop only images, and to no more than their size."
        )


def check_classes_are_named(unnamed: Collection[Any], min_count: int) -> None:
    """Refuse classes that are so rare that no client may name them. Call it in an agreement."""
    if unnamed:
        names = listing(sorted(map(str, unnamed)))
        raise InputError(
            f"No client has {min_count} examples of the class {names}, "
            "so disclosure.min_count lets none name it. Merge or remove such classes; or if they "
            "are numbers to predict, set data.task."
        )


def mixed_labels_error() -> InputError:
    """Return the error for clients whose labels cannot be put in one list."""
    return InputError("Some clients' labels are text and others' numbers. Use one kind.")


def number_labels(y: np.ndarray, labels: list[Any]) -> np.ndarray:
    """Return the place of each label in `y` among `labels`, or −1 where it has none."""
    place_of_label = {label: place for place, label in enumerate(labels)}
    distinct, inverse = np.unique(y, return_inverse=True)
    places = [place_of_label.get(label, -1) for label in distinct.tolist()]
    return np.array(places, np.int64)[inverse]


def _agree_on_shape(clients: list[Client], names: list[str], world: World) -> tuple[int, ...]:
    """Return the one shape of all clients' inputs, or name a client of each shape."""
    own = {client.x_train.shape[1:]: name for client, name in zip(clients, names, strict=True)}
    client_of_shape: dict[tuple[int, ...], str] = {}
    for seen in world.aggregator.collect(INPUT_SHAPES, own):
        client_of_shape.update(seen)
    if len(client_of_shape) > 1:
        found = listing(f"'{name}' has {shape}" for shape, name in client_of_shape.items())
        raise InputError(f"The clients' inputs differ in shape: {found}. Give them all one shape.")
    (shape,) = client_of_shape
    return shape


def _agree_on_labels(clients: list[Client], world: World) -> list[Any]:
    """Return, in order, every label that any client names, of its training or its test examples.

    A client names all its labels, unless the aggregator hides small counts.
    """
    counts_by_client = [_count_labels(client) for client in clients]
    labels = set(name_frequent(counts_by_client, world))
    texts = {label for label in labels if isinstance(label, str)}
    if texts and texts != labels:
        raise mixed_labels_error()

    if world.aggregator.min_count > 1:
        with world.agreement():
            for counts in counts_by_client:
                check_classes_are_named(counts.keys() - labels, world.aggregator.min_count)
    return sorted(labels)


def _count_labels(client: Client) -> Counter[Any]:
    counts: Counter[Any] = Counter()
    for y in (client.y_train, client.y_test):
        labels, uses = np.unique(y, return_counts=True)
        # One more than the limit is enough for the task to refuse them.
        kept = slice(MAX_CLASSES + 1)
        counts.update(dict(zip(labels[kept].tolist(), uses[kept].tolist(), strict=True)))
    return counts
