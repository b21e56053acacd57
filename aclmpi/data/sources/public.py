"""A public image set, dealt out to simulated clients."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import Client, LoadedClients, Reader, SourceOverrides, check_client_count
from aclmpi.data.partitioning.shifts import group_count, shifted
from aclmpi.data.partitioning.splits import blocks, deal
from aclmpi.data.sources.arrays import read_new
from aclmpi.data.sources.catalogue import locate
from aclmpi.data.sources.formats import ImageFile
from aclmpi.distributed.placement import place
from aclmpi.distributed.world import World
from aclmpi.errors import InputError

__all__ = ["load", "read_new"]


@dataclass(frozen=True)
class Pool:
    """The rows `first` to `first + len(labels)` of several files taken as one."""

    files: list[ImageFile]
    starts: np.ndarray
    labels: np.ndarray
    first: int = 0

    def take(self, hands: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The images and labels of each hand of rows, in one pass over the files."""
        rows = np.unique(np.concatenate([np.zeros(0, np.int64), *hands]))
        parts = np.split(rows + self.first, np.searchsorted(rows + self.first, self.starts[1:]))
        images = np.concatenate(
            [f.images(part - s) for f, part, s in zip(self.files, parts, self.starts, strict=True)]
        )
        return [(images[np.searchsorted(rows, hand)], self.labels[hand]) for hand in hands]


def _pool(files: list[ImageFile], classes: int, source: str) -> Pool:
    labels = [file.labels().astype(np.int64) for file in files]
    starts = np.cumsum([0] + [len(part) for part in labels[:-1]])
    joined = np.concatenate(labels)
    if len(joined) == 0 or joined.min() < 0 or joined.max() >= classes:
        raise InputError(
            f"These files do not have the labels 0 to {classes - 1} of {source}. "
            "Check data.source and data.path."
        )
    return Pool(files, starts, joined)


def load(config: DataConfig, seed: int, world: World, given: SourceOverrides) -> LoadedClients:
    check_client_count(config.clients)
    validation = config.evaluate == "validation"
    with world.agreement():
        found = locate(config)
        train = _pool(found.train, found.classes, config.source)
        if validation:
            cut = len(train.labels) * 5 // 6
            test = Pool(train.files, train.starts, train.labels[cut:], cut)
            train = Pool(train.files, train.starts, train.labels[:cut])
        else:
            test = _pool(found.test, found.classes, config.source)
        hands = deal(config, train.labels, test.labels, found.classes, seed)
        owners = place([len(hand) for hand in hands.train], world.size)
        groups = blocks(
            config.clients, 1 if config.shift.kind == "none" else group_count(config.shift)
        )

        def dealt(numbers: np.ndarray) -> list[Client]:
            trains = train.take([hands.train[i] for i in numbers])
            tests = test.take([hands.test[i] for i in numbers])
            view = partial(shifted, shift=config.shift, classes=found.classes, seed=seed)
            return [
                Client(*view(*own_train, group=group), *view(*own_test, group=group))
                for group, own_train, own_test in zip(groups[numbers], trains, tests, strict=True)
            ]

        read = Reader(dealt)
        clients = read(np.flatnonzero(owners == world.rank))

    true_groups = None
    if config.shift.kind != "none" or hands.groups is not None:
        both = groups * config.clients + (0 if hands.groups is None else hands.groups)
        true_groups = np.unique(both, return_inverse=True)[1]
    names = [str(i) for i in range(config.clients)]
    labels = list(range(found.classes))
    return LoadedClients(
        names,
        owners,
        clients,
        read,
        True,
        labels,
        true_groups=true_groups,
        validation=validation,
        levels=(0, 16 if config.source == "digits" else 255),
    )
