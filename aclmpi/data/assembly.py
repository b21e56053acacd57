"""From a source's clients to a `Federation`: the ranks agree on codings, counts and scales.

A private run may send few of these values, and is assembled in `privacy/` instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.budget import IS_SPOOLED
from aclmpi.data.clients import Client, LoadedClients, Reader
from aclmpi.data.common_format import CommonFormat, agree_on_format, check_inputs, collect_sizes
from aclmpi.data.examples import DIGEST_BYTES, Examples, digest_arrays, digest_client
from aclmpi.data.features.columns import count_codes
from aclmpi.data.features.drift import find_usual_ranges, sample_rows
from aclmpi.data.features.encoding import Encoding
from aclmpi.data.federation import Federation
from aclmpi.data.partitioning.folds import FOLDS, assign_folds
from aclmpi.data.partitioning.validation import with_validation_data
from aclmpi.data.spool import Inputs, SpooledInputs, in_blocks
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.moments import moments_of_blocks
from aclmpi.distributed.world import World
from aclmpi.errors import listing
from aclmpi.seeding import stream
from aclmpi.tasks.task import Task

# What an example takes beside its inputs: its target, and the number of its client.
TARGET_AND_CLIENT_BYTES = 16

LABEL_COUNTS = Label("each client's training examples of each class or stratum", Content.COUNTS)
FOLD_SIZES = Label("each client's number of training examples in each fold", Content.SIZES)
DIGESTS = Label("a checksum of each client's examples", Content.STATISTIC)
INPUT_BYTES = Label("the memory that one example takes", Content.PUBLIC)
SOLE_INPUT = Label("a checksum of the inputs that all of a rank's examples share", Content.PER_ROW)


def federate(
    loaded: LoadedClients, config: DataConfig, seed: int, world: World, *, fixed: bool
) -> Federation:
    """Return the federation of all ranks' loaded clients. Every rank must call it.

    If `fixed`, no rank can borrow another's clients. Nor can it where small counts are hidden.
    """
    min_count = world.aggregator.min_count
    fixed = fixed or min_count > 1
    mine = loaded.numbers_on(world.rank)
    owners = loaded.owners
    if config.evaluate == "validation" and not loaded.validation:
        loaded = with_validation_data(loaded, mine, config, seed)

    common = agree_on_format(loaded, world)
    targets = [client.y_train for client in loaded.clients]
    task = loaded.task.fit(targets, common.labels, world)
    task = task.with_ties(config, targets, world).with_fitted_bounds(config, targets, world)
    builder = _ExampleBuilder(source=loaded.read, common=common, task=task, seed=seed)
    train, test = builder.build(mine, loaded.clients)

    strata = _count_by_slot(task.strata(train.y), train.starts, task.stratum_count)
    label_counts = world.aggregator.by_client(LABEL_COUNTS, strata, owners)
    folds = _count_by_slot(train.folds, train.starts, FOLDS + 1)
    sizes = collect_sizes(train, owners, world)
    test_sizes = collect_sizes(test, owners, world)
    check_inputs(config, common.shape, test_sizes)

    *outer_axes, stored_width = train.x.shape[1:]
    width = stored_width - count_codes(loaded.reader)
    mean, std = _input_scales(train.x, width, world, already_scaled=loaded.scaled)
    encoding = Encoding(
        source=config.source,
        labels=common.labels,
        shape=[*outer_axes, width],
        mean=mean.tolist(),
        std=std.tolist(),
        crop=config.crop,
        reader=loaded.reader,
        target=task.stored(),
    )
    sample = train.x[sample_rows(train.starts, int(sizes.sum()))]
    input_bytes = max(world.aggregator.collect(INPUT_BYTES, train.x[:1].nbytes))
    warnings = _warnings(loaded.names, sizes, test_sizes, train.x, world)
    return Federation(
        names=loaded.names,
        owners=owners,
        movable=np.full(len(loaded.names), not fixed) & loaded.movable,
        sizes=sizes,
        test_sizes=test_sizes,
        label_counts=label_counts,
        fold_counts=world.aggregator.by_client(FOLD_SIZES, folds, owners),
        digests=_collect_digests(train, test, encoding, owners, world),
        true_groups=loaded.true_groups,
        encoding=encoding,
        example_bytes=input_bytes + TARGET_AND_CLIENT_BYTES,
        usual=find_usual_ranges(sample, encoding, world),
        notes=loaded.notes + _spooling_notes(train, test, world) + warnings,
        min_count=min_count,
        mine=mine,
        train=train,
        test=test,
        split_keys=[client.split_keys for client in loaded.clients],
        test_split_keys=[client.test_split_keys for client in loaded.clients],
        tested=loaded.tested if config.evaluate == "test" and min_count == 1 else [],
        local_notes=loaded.local_notes,
        read=None if fixed or world.size == 1 else builder.read,
        read_seconds=loaded.read.seconds,
        held_bytes=loaded.held_bytes,
    )


@dataclass(frozen=True, kw_only=True)
class _ExampleBuilder:
    """Turns clients into the examples that a model trains on, alike on whichever rank."""

    source: Reader
    common: CommonFormat
    task: Task
    seed: int

    def build(self, numbers: np.ndarray, clients: list[Client]) -> tuple[Examples, Examples]:
        """Return the training and the test examples of the clients, which have these numbers."""
        folds = [np.zeros(0, np.int8)]
        for number, client in zip(numbers.tolist(), clients, strict=True):
            rng = stream(self.seed, "folds", number)
            folds.append(assign_folds(client.y_train, client.split_keys, rng))
        train, test = self.common.join_clients(clients)
        train = train._replace(y=self.task.encode(train.y), folds=np.concatenate(folds))
        test = test._replace(y=self.task.encode(test.y))
        return train, test

    def read(self, numbers: np.ndarray) -> tuple[Examples, Examples]:
        """Read these clients from the source, and return what `build` does."""
        return self.build(numbers, self.source(numbers))


def _count_by_slot(values: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """Return how often each number below `width` is among each slot's values: (slots, width)."""
    slot_count = len(starts) - 1
    slots = np.repeat(np.arange(slot_count), np.diff(starts))
    cells = slots * width + values.astype(np.int64)
    return np.bincount(cells, minlength=slot_count * width).reshape(slot_count, width)


def _input_scales(
    x: Inputs, width: int, world: World, *, already_scaled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the deviation of the first `width` features or channels of all ranks."""
    if already_scaled:
        return np.zeros(width), np.ones(width)

    def read_blocks() -> Iterator[np.ndarray]:
        return (block[..., :width].reshape(-1, width) for block in in_blocks(x))

    return moments_of_blocks(read_blocks, width, world).as_float32()


def _collect_digests(
    train: Examples, test: Examples, encoding: Encoding, owners: np.ndarray, world: World
) -> list[str]:
    """Return every client's digest, in hexadecimal."""
    # A backbone's features are left out here, and a resumed run compares their means.
    own = np.zeros((len(train.sizes), DIGEST_BYTES), np.uint8)
    # The digest of very few rows would be a hash of a row, so it stays zero.
    for slot in np.flatnonzero(train.sizes + test.sizes >= world.aggregator.min_count).tolist():
        digest = digest_client(train, test, slot, input_count=encoding.exact_input_count)
        own[slot] = np.frombuffer(digest, np.uint8)
    return [row.tobytes().hex() for row in world.aggregator.by_client(DIGESTS, own, owners)]


def _spooling_notes(train: Examples, test: Examples, world: World) -> list[str]:
    is_spooled = any(isinstance(examples.x, SpooledInputs) for examples in (train, test))
    if not any(world.aggregator.collect(IS_SPOOLED, is_spooled)):
        return []
    return [
        "The examples are too large for data.memory. They wait in a temporary file, and are read "
        "when they are needed."
    ]


def _warnings(
    names: list[str], sizes: np.ndarray, test_sizes: np.ndarray, x: Inputs, world: World
) -> list[str]:
    """Return notes on data that can be trained on, but is hardly what the user meant."""
    notes = []
    untrained = [names[number] for number in np.flatnonzero(sizes == 0)]
    if untrained:
        notes.append(
            f"Given the shared model, for want of training examples: {listing(untrained)}."
        )
    is_untested = (sizes > 0) & (test_sizes < world.aggregator.min_count)
    untested = [names[number] for number in np.flatnonzero(is_untested)]
    if untested and test_sizes.any():
        notes.append(f"Trained but not scored, for want of test examples: {listing(untested)}.")
    if world.aggregator.permits(SOLE_INPUT) and _all_inputs_are_alike(x, world):
        notes.append(
            "Every training example has the same inputs, so they say nothing: only how often each "
            "target occurs can be learnt."
        )
    return notes


def _all_inputs_are_alike(x: Inputs, world: World) -> bool:
    """Return whether the examples on all ranks have one and the same inputs."""
    own: set[bytes | None] = set()  # stays empty on a rank without examples
    if len(x):
        first = np.asarray(x[:1])
        varied = any((block != first).any() for block in in_blocks(x))
        own.add(None if varied else digest_arrays(first))
    everyones = set().union(*world.aggregator.collect(SOLE_INPUT, own))
    return len(everyones) == 1 and None not in everyones
