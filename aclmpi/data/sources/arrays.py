"""`source: arrays`: a folder with one `<client>.npz` each."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import Client, LoadedClients, Reader, SourceOverrides
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.sources.folders import Entry, file_size, share_out, visible
from aclmpi.data.sources.formats import damaged
from aclmpi.distributed.world import World
from aclmpi.errors import CellError, InputError, listing
from aclmpi.memory import check_room
from aclmpi.tasks.registry import configured_task, inferred_task
from aclmpi.tasks.task import Task

MAX_CHANNELS = 4
KEYS = ("x_train", "y_train", "x_test", "y_test")


def load(config: DataConfig, seed: int, world: World, given: SourceOverrides) -> LoadedClients:
    assert config.path
    task, schema, labels, levels, ends = configured_task(config), given.schema, None, None, None
    if schema:
        hint = "its classes, or [lowest, highest]; for times, [0, longest]"
        schema.require({"x": "[lowest, highest] of any input", "y": hint})
        task, levels = task or schema.task("y"), schema.needed_range("x")
        if task.has_classes:
            labels = schema.classes("y", match_case=True)[1]
        else:
            ends = schema.needed_range("y")
    found, shapes = share_out(config.path, _scan, "<client>.npz files", world), set()

    def client(number: int) -> Client:
        arrays = read_arrays(path := found.paths[number])
        own = _client(arrays, path, task)
        shapes.add(arrays["x_train"].shape[1:])
        if labels is None:
            return own
        y_train, y_test = (_numbered(y, labels, path) for y in (own.y_train, own.y_test))
        return own._replace(y_train=y_train, y_test=y_test)

    read = Reader(lambda numbers: [client(number) for number in numbers])
    with world.agreement():
        clients = read(found.mine)
    if task is None:
        kinds = {y.dtype.kind for c in clients for y in (c.y_train, c.y_test)}
        kinds = set().union(*world.public.allgather(kinds))
        if {"f", "U"} <= kinds:
            raise InputError("Some clients' labels are text and others' numbers. Use one kind.")
        task = inferred_task(from_numbers="f" in kinds)
    reader = {"given_shape": list(min(set().union(*world.public.allgather(shapes))))}
    where = found.names, found.owners, clients, read, found.movable
    return LoadedClients(*where, labels, task, levels=levels, ends=ends, reader=reader)


def _numbered(y: np.ndarray, labels: list[Any], path: Path) -> np.ndarray:
    known, names = {str(label): i for i, label in enumerate(labels)}, list(map(str, y.tolist()))
    if unknown := sorted(set(names) - known.keys()):
        quote = f"label {listing(unknown)},"
        raise CellError(
            f"{path} has the {quote} and the classes are {listing(labels, 10)}. Remove those "
            "examples, or train with that class too.",
            quote,
        )
    return np.array([known[name] for name in names], np.int64)


def read_new(
    path: Path, config: DataConfig, encoding: Encoding, labelled: bool, given: SourceOverrides
) -> NewData:
    """Reads `x` and `y`; failing those, the training part if `labelled`, and else the test part."""
    arrays, part = read_arrays(path), "train" if labelled else "test"
    keys = ["x", "y"] if "x" in arrays else [f"x_{part}", f"y_{part}"]
    if missing := [key for key in keys[: 1 + labelled] if key not in arrays]:
        raise InputError(
            f"{path} lacks {listing(missing)}. Save an .npz with {listing(keys[: 1 + labelled])}."
        )
    x, y = inputs(arrays[keys[0]], f"{path}: {keys[0]}"), None
    if list(x.shape[1:]) != encoding.raw_shape:
        raise InputError(
            f"{path} has examples of shape {x.shape[1:]}, and the run took "
            f"{tuple(encoding.raw_shape)}. Give the same shape."
        )
    if labelled:
        y = _labelled(arrays, keys[0], keys[1], path, type(encoding.task))[1]
    if y is not None and encoding.labels:
        y = _numbered(y, encoding.labels, path)
    return NewData(x, y, "row", list(range(len(x))))


def _scan(folder: Path) -> list[Entry]:
    files = [path for path in visible(folder) if path.suffix.lower() == ".npz"]
    return [Entry(path.stem, path, file_size(path)) for path in files]


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an .npz file; an .npy file's is named x."""
    try:
        with path.open("rb") as file:
            size = file_size(path)
            if zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    size = sum(member.file_size for member in archive.infolist())
            check_room(2 * size, f"Reading {path}", "Use a part of its examples")
            stored = np.load(file, allow_pickle=False)
            return {"x": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (MemoryError, OverflowError):
        raise damaged(path, "its header claims more than it holds") from None
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            raise InputError(
                f"{path} holds Python objects, which are not read. Save numbers, and text "
                "labels as y.astype(str)."
            ) from None
        raise damaged(path, "it is no NumPy file" if "pickle" in str(error) else error) from None


def _client(arrays: dict[str, np.ndarray], path: Path, task: type[Task] | None) -> Client:
    if missing := [key for key in KEYS if key not in arrays]:
        raise InputError(f"{path} lacks {listing(missing)}. Save {listing(KEYS)} in it.")
    x_train, y_train = _labelled(arrays, "x_train", "y_train", path, task)
    if arrays["x_test"].size == 0 == arrays["y_test"].size:
        return Client(x_train, y_train, x_train[:0], y_train[:0])
    x_test, y_test = _labelled(arrays, "x_test", "y_test", path, task)
    if x_test.shape[1:] != x_train.shape[1:]:
        raise InputError(
            f"{path}: x_train has the shape {arrays['x_train'].shape} and x_test "
            f"{arrays['x_test'].shape}. Give their examples one shape."
        )
    return Client(x_train, y_train, x_test, y_test)


def _labelled(
    arrays: dict[str, np.ndarray], x_key: str, y_key: str, path: Path, task: type[Task] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Labels come back as text or int64, and anything to be taken as a number as float64."""
    x, y, where = inputs(arrays[x_key], f"{path}: {x_key}"), arrays[y_key], f"{path}: {y_key}"
    has_event = task is not None and task.has_event
    numeric = task is not None and not task.has_classes
    if y.shape not in ([(len(x), 2)] if has_event else [(len(x),), (len(x), 1)]):
        wanted = "Give one label for each, not one-hot rows; times and events need data.task"
        raise InputError(
            f"{where} has the shape {y.shape}, for {len(x)} examples. "
            f"{'Give a row of time and event for each' if has_event else wanted}."
        )
    y = y if has_event else y.reshape(-1)
    if y.dtype.kind in "SU" and not numeric:
        return x, np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
    if y.dtype.kind not in "biuf":
        raise InputError(f"{where} is {y.dtype}. Give numbers{'' if numeric else ' or text'}.")
    values = y.astype(np.float64)
    unusable = ~(np.abs(values.reshape(len(y), -1)) < 1e30).all(1)
    if unusable.any():
        raise InputError(
            f"{where} has missing values or infinity in row {unusable.argmax()}. "
            "Correct or remove it."
        )
    first_fault = task.first_fault(values) if task else None
    if first_fault:
        row, fault = first_fault
        raise InputError(f"{where} has {fault.found} in row {row}. Correct or remove it.")
    has_fractions = (values != np.trunc(values)).any()
    return x, values if numeric or has_fractions else y.astype(np.int64)


def inputs(x: np.ndarray, where: str) -> np.ndarray:
    """Checked vectors (n, features) or images (n, height, width, channels)."""
    if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 4:
        raise InputError(
            f"{where} is {x.dtype} of shape {x.shape}. Give numbers, as vectors (n, d), "
            "grey images (n, h, w) or images with channels."
        )
    if x.size == 0:
        raise InputError(f"{where} is empty. Add examples, or remove the file.")
    if x.dtype != np.uint8:
        with np.errstate(over="ignore"):
            x = x.astype(np.float32, copy=False)
        if not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
            raise InputError(
                f"{where} has NaN or infinity in row {np.argmin(finite)}. Fill or remove it."
            )
    if x.ndim == 3:
        return x[..., None]
    if x.ndim == 4 and (x.shape[3] > MAX_CHANNELS or x.shape[1] <= MAX_CHANNELS):
        channels_last = x.shape[1] == x.shape[2] != x.shape[3]
        return x if channels_last else x.transpose(0, 2, 3, 1)
    return x
