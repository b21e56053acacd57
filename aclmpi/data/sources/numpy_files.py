"""Reading NumPy files, and checking the inputs and targets in them."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aclmpi.data.budget import MemoryBudget
from aclmpi.data.features.encoding import Encoding
from aclmpi.data.sources.folders import file_size
from aclmpi.data.sources.reading import damaged_file_error, unreadable_file_error
from aclmpi.errors import CellError, InputError, listing
from aclmpi.memory import check_room
from aclmpi.tasks.task import Task

# NumPy's codes for booleans, integers and floats; and for bytes and strings.
NUMBER_KINDS = "biuf"
TEXT_KINDS = "SU"
# An axis that is no longer than this may hold an image's channels.
MAX_CHANNELS = 4
# A target of this size or more counts as infinite.
MAX_TARGET = 1e30

# The number by which a message calls each row of an array, if that is not its place there.
RowNumbers = Sequence[int] | np.ndarray | None


def read_arrays(path: Path, budget: MemoryBudget | None = None) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file by name. The one array of an .npy file is named x."""
    try:
        with path.open("rb") as file:
            size = _unpacked_size(path)
            if budget:
                budget.check_fits_at_once(size, str(path))
            # The arrays are copied once, as they are converted.
            check_room(2 * size, f"Reading {path}", "Use a part of its examples")
            stored = np.load(file, allow_pickle=False)
            return {"x": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise unreadable_file_error(path, error) from None
    except (MemoryError, OverflowError):
        raise damaged_file_error(path, "its header claims more than it holds") from None
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            raise InputError(
                f"{path} holds Python objects, which are not read. Save numbers, and text "
                "labels as y.astype(str)."
            ) from None
        # NumPy takes any file that it does not know for a pickle.
        reason = "it is no NumPy file" if "pickle" in str(error) else error
        raise damaged_file_error(path, reason) from None


def _unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return file_size(path)
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def parse_inputs(
    x: np.ndarray,
    *,
    where: str,
    may_be_empty: bool = False,
    as_given: bool = False,
    rows: RowNumbers = None,
) -> np.ndarray:
    """Return checked vectors (n, features) or images (n, height, width, channels).

    Bytes stay bytes, and all else becomes float32. With `as_given`, the axes stay as they are, and
    so do all whole numbers. `where` names the array in an error.
    """
    has_usable_axes = x.ndim >= 2 if as_given else x.ndim in (2, 3, 4)
    if x.dtype.kind not in NUMBER_KINDS or not has_usable_axes:
        raise InputError(
            f"{where} is {x.dtype} of shape {x.shape}. Give numbers, as vectors (n, d), "
            "grey images (n, h, w) or images with channels."
        )
    if 0 in x.shape[1:] or (len(x) == 0 and not may_be_empty):
        raise InputError(f"{where} is empty. Add examples, or remove the file.")
    if as_given and x.dtype.kind != "f":
        return _as_whole_numbers(x)
    if x.dtype != np.uint8:
        with np.errstate(over="ignore"):  # what overflows is refused just below
            x = x.astype(np.float32, copy=False)
        is_finite = _all_in_row(np.isfinite(x))
        if not is_finite.all():
            row = _row_number(np.argmin(is_finite), rows)
            raise InputError(f"{where} has NaN or infinity in row {row}. Fill or remove it.")

    if as_given:
        return x
    if x.ndim == 3:
        return x[..., None]
    if x.ndim == 4 and _has_channels_first(x.shape[1:]):
        return x.transpose(0, 2, 3, 1)
    return x


def check_like_training(x: np.ndarray, encoding: Encoding, *, where: object) -> None:
    """Refuse further inputs of another shape than a run took, or that its type cannot hold."""
    if list(x.shape[1:]) != encoding.raw_shape:
        raise InputError(
            f"{where} has examples of shape {x.shape[1:]}, and the run took "
            f"{tuple(encoding.raw_shape)}. Give the same shape."
        )
    if encoding.input_type.is_floating_point:
        return
    kind = encoding.reader["unscaled"]["type"]
    if x.dtype.kind == "f" or not np.array_equal(x, x.astype(kind)):
        raise InputError(f"{where} has values that are no {kind}, which the run took. Give such.")


def _as_whole_numbers(x: np.ndarray) -> np.ndarray:
    """Return whole numbers in their own type; or as int64, where PyTorch cannot index that."""
    is_wide_unsigned = x.dtype.kind == "u" and x.dtype.itemsize > 1
    return x.astype(np.int64 if is_wide_unsigned else x.dtype.name, copy=False)


def _row_number(place: int | np.integer, rows: RowNumbers) -> int:
    return int(place if rows is None else rows[int(place)])


def _all_in_row(mask: np.ndarray) -> np.ndarray:
    return np.asarray(mask.all(axis=tuple(range(1, mask.ndim))))


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    """Guess whether an image of this shape is (channels, height, width)."""
    first, middle, last = shape
    if first == middle and middle != last:  # a square, followed by its channels
        return False
    return first <= MAX_CHANNELS or last > MAX_CHANNELS


def parse_targets(
    y: np.ndarray, count: int, task: type[Task] | None, *, where: str, rows: RowNumbers = None
) -> np.ndarray:
    """Return the checked targets of `count` examples. Without a `task`, any single ones pass.

    Labels come back as text or int64, and anything to be taken as a number as float64. A
    one-hot row is the label of its column's number.
    """
    has_event = task is not None and task.has_event
    must_be_numbers = task is not None and not task.has_classes
    if not must_be_numbers and _is_one_hot(y):
        y = y.argmax(1)
    y = _with_target_shape(y, count, has_event=has_event, where=where)

    if y.dtype.kind in TEXT_KINDS and not must_be_numbers:
        return np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
    if y.dtype.kind not in NUMBER_KINDS:
        wanted = "numbers" if must_be_numbers else "numbers or text"
        raise InputError(f"{where} is {y.dtype}. Give {wanted}.")

    values = y.astype(np.float64)
    _check_target_values(values, task, where, rows)
    has_fractions = (values != np.trunc(values)).any()
    if must_be_numbers or has_fractions:
        return values
    return y.astype(np.int64)


def _is_one_hot(y: np.ndarray) -> bool:
    if y.ndim != 2 or y.shape[1] < 2 or y.dtype.kind not in NUMBER_KINDS:
        return False
    return bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())


def _with_target_shape(y: np.ndarray, count: int, *, has_event: bool, where: str) -> np.ndarray:
    """Return the targets as (count,), or as (count, 2) if they are times and events."""
    if has_event and y.shape == (count, 2):
        return y
    if not has_event and y.shape in ((count,), (count, 1)):
        return y.reshape(-1)
    if has_event:
        fix = "Give a row of time and event for each"
    else:
        fix = "Give each one label, or a row with a single 1; times and events need data.task"
    raise InputError(f"{where} has the shape {y.shape}, for {count} examples. {fix}.")


def _check_target_values(
    values: np.ndarray, task: type[Task] | None, where: str, rows: RowNumbers
) -> None:
    is_usable = _all_in_row(np.abs(values) < MAX_TARGET)
    if not is_usable.all():
        row = _row_number(is_usable.argmin(), rows)
        raise InputError(
            f"{where} has missing values or infinity in row {row}. Correct or remove it."
        )
    first_fault = task.first_fault(values) if task else None
    if first_fault:
        place, fault = first_fault
        row = _row_number(place, rows)
        raise InputError(f"{where} has {fault.found} in row {row}. Correct or remove it.")


def number_known_labels(y: np.ndarray, labels: list[Any], path: Path | str) -> np.ndarray:
    """Return the place of each of a file's labels among `labels`, which must have them all."""
    place_of_name = {str(label): place for place, label in enumerate(labels)}
    names = [str(label) for label in y.tolist()]
    unknown = sorted(set(names) - place_of_name.keys())
    if unknown:
        quote = f"label {listing(unknown)},"
        raise CellError(
            f"{path} has the {quote} and the classes are {listing(labels, 10)}. Remove those "
            "examples, or train with that class too.",
            quote,
        )
    return np.array([place_of_name[name] for name in names], np.int64)
