"""Bringing a finished run's arrays and tensors to the current format."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from aclmpi.storage import layout
from aclmpi.storage.migration.documents import Neighbours

# Since format 2, a test example's record for classes has whether it was right, its class, its
# loss and the confidence; and then each class's probability, if there are at most so many.
FIXED_COLUMNS = 4
MAX_RECORDED_CLASSES = 20
# In a histogram of a regression's errors.
ERROR_BINS = 256


def lacks_file(name: str, version: int) -> bool:
    """Return whether a finished run of this format has `unknown_records` in place of a file."""
    return version == 1 and name == layout.RECORDS


def unknown_records(
    record: dict[str, Any], methods: Iterable[str], prefix: str
) -> dict[str, np.ndarray]:
    """Return the arrays of records.npz whose keys start with `prefix`, for a run of format 1.

    That format kept only whether each answer was right, in scores.npz. The rest is NaN.
    """
    examples = sum(record["test_sizes"])
    arrays = {}
    for method in methods:
        arrays[f"{method}/records"] = unknown_columns(examples, record)
        arrays[f"{method}/errors"] = empty_histograms(record)
    return {key: array for key, array in arrays.items() if key.startswith(prefix)}


def unknown_columns(examples: int, record: dict[str, Any]) -> np.ndarray:
    """Return NaN for all but the first column of so many records. `record` is run.json."""
    classes = len(record["encoding"]["labels"])
    width = FIXED_COLUMNS
    if classes <= MAX_RECORDED_CLASSES:
        width += classes
    return np.broadcast_to(np.float32(np.nan), (examples, width - 1))


def empty_histograms(record: dict[str, Any]) -> np.ndarray:
    """Return each client's histogram of errors as classes have it: with no bins."""
    return np.zeros((len(record["clients"]), 0), np.int32)


def was_deleted(name: str, record: dict[str, Any], folder: Neighbours) -> bool:
    """Return whether this is a records.npz that the user deleted, as its run's warning advises."""
    return name == layout.RECORDS and bool(record["warnings"]) and not folder.has(name)


def unknown_errors(
    record: dict[str, Any], methods: Iterable[str], prefix: str
) -> dict[str, np.ndarray]:
    """Return what stands in for a deleted records.npz: histograms of NaN, and so no intervals."""
    histograms = np.full((len(record["clients"]), ERROR_BINS), np.nan)
    keys = [f"{method}/errors" for method in methods]
    return {key: histograms for key in keys if key.startswith(prefix)}


def migrate_blend(state: dict[str, Tensor], version: int) -> dict[str, Tensor]:
    """Return a blend's `state_dict` in the current format. Format 2 named one tensor otherwise."""
    if version > 2:
        return state
    renamed = {"firmness": "prior_precision"}
    return {renamed.get(name, name): tensor for name, tensor in state.items()}
