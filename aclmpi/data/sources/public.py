"""The public image sets as a source: their rows are dealt out to simulated clients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.config.data import ShiftConfig
from aclmpi.data.clients import Client, LoadedClients, Reader, SourceOverrides, check_client_count
from aclmpi.data.partitioning.label_mixes import consecutive_groups
from aclmpi.data.partitioning.shifts import apply_shift, count_shift_groups
from aclmpi.data.partitioning.splits import Deal, deal
from aclmpi.data.sources.arrays import read_new
from aclmpi.data.sources.catalogue import PublicSet, locate
from aclmpi.data.sources.formats import ImageFile
from aclmpi.distributed.placement import place
from aclmpi.distributed.world import World
from aclmpi.errors import InputError

# A finished run takes further examples as NumPy files.
__all__ = ["load", "read_new"]


def load(config: DataConfig, seed: int, world: World, overrides: SourceOverrides) -> LoadedClients:
    """Deal a public set out to clients, and read this rank's. Every rank must call it."""
    check_client_count(config.clients)
    with world.agreement():
        public_set = locate(config)
        simulation = _simulate_clients(public_set, config, seed)
        owners = place([len(rows) for rows in simulation.deal.train], world.size)
        read = Reader(simulation.read_clients)
        clients = read(np.flatnonzero(owners == world.rank))

    return LoadedClients(
        names=[str(number) for number in range(config.clients)],
        owners=owners,
        clients=clients,
        read=read,
        movable=True,
        labels=list(range(public_set.classes)),
        true_groups=simulation.true_groups(),
        validation=config.evaluate == "validation",
        levels=(0, public_set.white),
    )


@dataclass(frozen=True, kw_only=True)
class _Pool:
    """Consecutive rows of several files that are taken as one."""

    files: Sequence[ImageFile]
    file_starts: np.ndarray  # the row at which each file begins
    labels: np.ndarray  # of the pool's rows
    first_row: int = 0  # the row of the files at which the pool begins

    def split_at(self, row: int) -> tuple["_Pool", "_Pool"]:
        """Return the pool of the rows before `row`, and that of the others."""
        before = replace(self, labels=self.labels[:row])
        after = replace(self, labels=self.labels[row:], first_row=self.first_row + row)
        return before, after

    def read(self, rows_by_client: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each client's images and labels, from one pass over the files."""
        wanted = np.unique(np.concatenate([np.zeros(0, np.int64), *rows_by_client]))
        images = self._read_images(wanted + self.first_row)
        return [
            (images[np.searchsorted(wanted, rows)], self.labels[rows]) for rows in rows_by_client
        ]

    def _read_images(self, rows: np.ndarray) -> np.ndarray:
        rows_by_file = np.split(rows, np.searchsorted(rows, self.file_starts[1:]))
        images = []
        for file, start, own_rows in zip(self.files, self.file_starts, rows_by_file, strict=True):
            images.append(file.read_images(own_rows - start))
        return np.concatenate(images)


@dataclass(frozen=True, kw_only=True)
class _Simulation:
    """Which rows each simulated client has, and how it sees them. All ranks have the same."""

    train: _Pool
    test: _Pool
    deal: Deal
    shift: ShiftConfig
    shift_groups: np.ndarray  # of each client
    classes: int
    seed: int

    def read_clients(self, numbers: np.ndarray) -> list[Client]:
        """Read the clients with these numbers, and apply each one's shift."""
        train_parts = self.train.read([self.deal.train[number] for number in numbers])
        test_parts = self.test.read([self.deal.test[number] for number in numbers])
        shift = partial(apply_shift, shift=self.shift, classes=self.classes, seed=self.seed)
        clients = []
        for number, train, test in zip(numbers, train_parts, test_parts, strict=True):
            x_train, y_train = shift(*train, group=self.shift_groups[number])
            x_test, y_test = shift(*test, group=self.shift_groups[number])
            clients.append(Client(x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test))
        return clients

    def true_groups(self) -> np.ndarray | None:
        """Return each client's planted group: clients share one if both shift and split agree."""
        if self.shift.kind == "none" and self.deal.groups is None:
            return None
        pairs = self.shift_groups * len(self.shift_groups)
        if self.deal.groups is not None:
            pairs = pairs + self.deal.groups
        _, groups = np.unique(pairs, return_inverse=True)
        return groups


def _simulate_clients(public_set: PublicSet, config: DataConfig, seed: int) -> _Simulation:
    """Decide each client's rows and shift, from the labels alone."""
    classes = public_set.classes
    train = _read_pool(public_set.train, classes, config.source)
    if config.evaluate == "validation":
        # The last sixth of the training set stands in for the test set, which is not read.
        train, test = train.split_at(len(train.labels) * 5 // 6)
    else:
        test = _read_pool(public_set.test, classes, config.source)
    return _Simulation(
        train=train,
        test=test,
        deal=deal(config, train.labels, test.labels, classes=classes, seed=seed),
        shift=config.shift,
        shift_groups=consecutive_groups(config.clients, count_shift_groups(config.shift)),
        classes=classes,
        seed=seed,
    )


def _read_pool(files: Sequence[ImageFile], classes: int, source: str) -> _Pool:
    """Read the files' labels, and check that they are those of `source`."""
    labels_by_file = [file.read_labels().astype(np.int64) for file in files]
    labels = np.concatenate(labels_by_file)
    if len(labels) == 0 or labels.min() < 0 or labels.max() >= classes:
        raise InputError(
            f"These files do not have the labels 0 to {classes - 1} of {source}. "
            "Check data.source and data.path."
        )
    lengths = [len(own) for own in labels_by_file]
    return _Pool(files=files, file_starts=np.cumsum([0, *lengths[:-1]]), labels=labels)
