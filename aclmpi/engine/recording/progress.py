"""How far a run has come, which rank 0 keeps, and the messages by which it learns that."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

PHASES = ("train", "communication", "evaluate", "store")


@dataclass
class Outcome:
    """One method's results so far."""

    records: np.ndarray  # the task's record of each test example, in order of client
    losses: np.ndarray  # the training loss, summed over the steps of each point of the curve
    scores: np.ndarray  # at each evaluation
    errors: np.ndarray  # each client's histogram of its errors on held-out training examples
    stored: dict[int, str] = field(default_factory=dict)  # finished models' checksums
    # Means over all ranks. `communication` is the part of `train` spent in the team's sums.
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    groups: list[int] | None = None  # where training itself decides them


@dataclass
class Progress:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    # For each job, the step that each of the checkpoint's snapshots has reached.
    running: dict[str, dict[int, int]] = field(default_factory=dict)
    teams: dict[str, Any] = field(default_factory=dict)  # what the scheduler chose
    seconds: float = 0.0  # of the whole run, with the kept work of earlier attempts
    training: float = 0.0  # of those, from the end of planning


@dataclass
class Tally:
    """What one rank has done for a job since it last said."""

    job: str
    losses: np.ndarray | float = 0.0
    steps: int = 0  # times models; counted by the team's first rank
    # The first and last of some steps, and this rank's share in the job's curves over them.
    spans: list[tuple[int, int, float]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    scores: list[tuple[str, int, float]] = field(default_factory=list)  # output, point, amount
    records: list[tuple[str, int, np.ndarray]] = field(default_factory=list)  # by output, client
    errors: list[tuple[str, int, np.ndarray]] = field(default_factory=list)
    groups: dict[str, list[int]] = field(default_factory=dict)
    ended: bool = False  # whether this rank is through with one of its assignments


class Finished(NamedTuple):
    """A trained model, as a safetensors file."""

    output: str
    number: int
    data: bytes


class Snapshot(NamedTuple):
    """A model in training, as a safetensors file."""

    job: str
    number: int
    step: int
    data: bytes
