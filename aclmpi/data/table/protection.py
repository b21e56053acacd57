"""How far a run guards the rows of a table, which decides how the table is loaded."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from aclmpi.data.clients import SourceOverrides
from aclmpi.distributed.aggregator import Label
from aclmpi.distributed.world import World


class Protection(Enum):
    """What a run promises of a client's rows."""

    NONE = auto()
    # Nothing of a single row leaves its rank, and a client names none of its rare values.
    DISCLOSURE = auto()
    # Besides, no row may change how another is read or split, and no count or size is sent.
    PRIVACY = auto()

    @classmethod
    def of_run(cls, overrides: SourceOverrides) -> "Protection":
        if overrides.private:
            return cls.PRIVACY
        return cls.DISCLOSURE if overrides.guards_rows else cls.NONE

    @property
    def guards_rows(self) -> bool:
        return self is not Protection.NONE

    @property
    def is_private(self) -> bool:
        return self is Protection.PRIVACY


@dataclass(frozen=True)
class Pooling:
    """Combines counts over the ranks of `world`. With no world, they stay this rank's own.

    So one rule can judge a column from all rows, or where those are guarded from the rows at hand.
    """

    world: World | None

    def sum(self, label: Label, array: np.ndarray) -> np.ndarray:
        return self.world.aggregator.sum(label, array) if self.world else array

    def max(self, label: Label, array: np.ndarray) -> np.ndarray:
        return self.world.aggregator.max(label, array) if self.world else array

    def agreement(self) -> AbstractContextManager[None]:
        return self.world.agreement() if self.world else nullcontext()


NO_POOLING = Pooling(None)
