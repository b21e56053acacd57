"""The order in which cross-validation tries the linear member's priors.

Each prior in turn is multiplied by a factor for as long as that pays. If the first such move does
not pay, it is divided instead. The search is a value, so that a checkpoint can hold it.
"""

import math
from dataclasses import dataclass, replace

from aclmpi.planning.linear.design import Priors

START = Priors(shared=10.0, intercepts=3.0, slopes=100.0)
# The fields of `Priors`, in the order in which they are searched.
ORDER = ("slopes", "shared", "intercepts")
FACTOR = 3.0
MAX_MOVES = 6  # of one prior
# After the trial of the start: for each prior, one move up that fails, and then all moves down.
MAX_TRIALS = len(ORDER) * (1 + MAX_MOVES)


@dataclass(frozen=True, kw_only=True)
class PriorSearch:
    """How far the search has come."""

    best: Priors
    place: int = 0  # in ORDER, of the prior that is being moved
    upwards: bool = True
    moves: int = 0  # of that prior, that have paid

    @classmethod
    def begin(cls, *, client_slopes: bool) -> "PriorSearch":
        """Return a search from the usual start. Without `client_slopes`, their prior is rigid."""
        if client_slopes:
            return cls(best=START)
        return cls(best=replace(START, slopes=math.inf), place=ORDER.index("shared"))

    @property
    def finished(self) -> bool:
        return self.place == len(ORDER)

    def proposal(self) -> Priors:
        """Return the priors to try next."""
        name = ORDER[self.place]
        factor = FACTOR if self.upwards else 1 / FACTOR
        return replace(self.best, **{name: getattr(self.best, name) * factor})

    def after_success(self) -> "PriorSearch":
        """Return the search as it stands if the proposal did better than the best."""
        if self.moves + 1 == MAX_MOVES:
            return PriorSearch(best=self.proposal(), place=self.place + 1)
        return replace(self, best=self.proposal(), moves=self.moves + 1)

    def after_failure(self) -> "PriorSearch":
        """Return the search as it stands if the proposal did no better."""
        if self.upwards and self.moves == 0:
            return replace(self, upwards=False)
        return PriorSearch(best=self.best, place=self.place + 1)
