"""What every rank knows of all clients, and the examples of its own."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from aclmpi.data.checking.findings import Finding
from aclmpi.data.clients import TestOrigin
from aclmpi.data.examples import Examples, digest_arrays, digest_client
from aclmpi.data.features.encoding import Encoding
from aclmpi.errors import InputError


def prior_counts(label_counts: np.ndarray, untrained: np.ndarray) -> np.ndarray:
    """Return the counts behind each client's label prior. The `untrained` have everyone's."""
    counts = label_counts.copy()
    counts[untrained] = label_counts.sum(0)
    return counts


@dataclass(kw_only=True)
class Federation:
    """A run's clients, ready for planning and training. `assembly.federate` builds one."""

    # The same on every rank, with an entry for each client.
    names: list[str]
    owners: np.ndarray  # the rank that loaded it
    movable: np.ndarray  # whether the other ranks may read it too
    sizes: np.ndarray  # its number of training examples; see `shown_sizes`
    test_sizes: np.ndarray
    label_counts: (
        np.ndarray
    )  # (clients, classes or strata), of training examples; small ones rounded
    fold_counts: np.ndarray  # (clients, FOLDS + 1), of training examples
    digests: list[str]  # by which a resumed run or another rank knows its examples again
    true_groups: np.ndarray | None  # its planted group, in a simulation

    # The same on every rank, of the data as a whole.
    encoding: Encoding
    example_bytes: int  # the memory that one example takes
    usual: dict[str, list[float]]  # the inputs' usual ranges; see features/drift.py
    notes: list[str]  # for the user
    findings: list[Finding] = field(default_factory=list)  # of the check of the data
    min_count: int = 1  # `disclosure.min_count`: no smaller count may be stored or printed
    public: np.ndarray | None = None  # inputs that belong to no client, for FedHeNN's alignment

    # This rank's own.
    mine: np.ndarray  # the number of the client in each slot of `train` and `test`
    train: Examples
    test: Examples
    # By slot, for the clients that this rank loaded and not those that it borrowed.
    split_keys: list[np.ndarray | None]  # see `Client.split_keys`
    test_split_keys: list[np.ndarray | None]
    tested: list[TestOrigin]
    local_notes: list[str] = field(default_factory=list)  # to print here; never sent or stored
    # Reads the training and test examples of further clients. None where nothing can move.
    read: Callable[[np.ndarray], tuple[Examples, Examples]] | None
    read_seconds: float  # that this rank took to read its own clients
    held_bytes: float = math.inf  # the most of its inputs that this rank keeps in memory

    @property
    def shown_sizes(self) -> np.ndarray:
        """The clients' training sizes as they may be stored or printed.

        Where small counts are hidden, these are sums of the rounded label counts. An exact size
        would give a rounded count away, as the difference.
        """
        return self.sizes if self.min_count == 1 else self.label_counts.sum(1)

    @property
    def shown_test_sizes(self) -> np.ndarray:
        """The test sizes as they may be stored or printed: 0 where too few to be scored."""
        return np.where(self.test_sizes < self.min_count, 0, self.test_sizes)

    @property
    def untrained(self) -> np.ndarray:
        """A mask of the clients that have only test examples. Under privacy none is known to."""
        return self.sizes == 0

    @cached_property
    def prior_counts(self) -> np.ndarray:
        """The counts behind each client's label prior."""
        return prior_counts(self.label_counts, self.untrained)

    def borrow(self, clients: np.ndarray) -> None:
        """Hold these clients too, by reading them from the source. Planning must be over."""
        lacking = np.setdiff1d(clients, self.mine)
        if len(lacking) == 0:
            return
        assert self.read and self.movable[lacking].all()
        train, test = self.read(lacking)
        for slot, client in enumerate(lacking):
            if digest_client(train, test, slot).hex() != self.digests[client]:
                raise InputError(
                    f"Two ranks read different data for client '{self.names[client]}': the hosts' "
                    "copies differ, or a file changed. Copy the same files to all hosts, or set "
                    "train.placement=fixed."
                )
        self.mine = np.concatenate([self.mine, lacking])
        self.train = self.train.followed_by(train)
        self.test = self.test.followed_by(test)

    def record(self) -> dict[str, Any]:
        """Return what a run stores of its data: enough to use its models, and to know it again."""
        return {
            "clients": self.names,
            "label_counts": self.label_counts.tolist(),
            "untrained": np.flatnonzero(self.untrained).tolist(),
            "test_sizes": self.shown_test_sizes.tolist(),
            "digests": self.digests,
            "public": None if self.public is None else digest_arrays(self.public).hex(),
            "encoding": asdict(self.encoding),
            "usual": self.usual,
        }
