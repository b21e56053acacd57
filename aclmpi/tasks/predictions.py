"""What `aclmpi.predict` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Predictions:
    """One entry for each input. `probabilities` is (inputs, classes), in the order of `classes`."""

    labels: list[Any]
    probabilities: np.ndarray
    classes: list[Any]
    clients: list[str]
    ids: list[Any]  # each input's line in a table, its file, or its row in an array
    notes: list[str]
