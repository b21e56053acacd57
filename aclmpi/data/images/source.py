"""`source: images`: folders of the form client/class/file."""

import re
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import Client, LoadedClients, Reader, SourceOverrides, Tested, held_out
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.images.folders import SUFFIXES, Listed, client_folders, is_image, listed
from aclmpi.data.images.pixels import decoded, float_factor, float_peak
from aclmpi.data.names import natural_order, one_yes_and_no, places_of, value_key
from aclmpi.data.sources.folders import Entry, files_below, share_out
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.memory import check_room
from aclmpi.seeding import stream
from aclmpi.tasks.registry import configured_task, inferred_task
from aclmpi.tasks.task import Task

MAX_BYTES = 2**33
# Of its pixels, that a rank holds while it sorts them into training and test examples.
COPIES = 3


def load(config: DataConfig, seed: int, world: World, given: SourceOverrides) -> LoadedClients:
    assert config.path
    root, schema, framing = config.path, given.schema, given.framing
    task = configured_task(config) or inferred_task(from_numbers=False)
    side, numeric = framing.side if framing else config.image_size, not task.has_classes
    if schema:
        schema.require({"y": "[lowest, highest]" if numeric else "the classes"})
    folders: dict[str, list[Path]] = {}

    def everything(name: str) -> list[Path]:
        return [file for folder in folders[name] for file in files_below(folder)]

    def scan(_: Path) -> list[Entry]:
        folders.update(client_folders(root))
        return [Entry(name, own[0], len(everything(name))) for name, own in folders.items()]

    found = share_out(root, scan, "client/class/file folders", world)
    with world.agreement():
        mine = [listed(folders[found.names[number]], root) for number in found.mine]
    files = [file for own in mine for file in own.files]
    # With a schema no range is read from the pixels, so floating-point ones run from 0 to 1.
    peak = 1.0 if schema else float(world.public.max(np.array([float_peak(files)]))[0])
    on_host = sum(world.public.on_this_host(len(files))[1])
    with world.agreement():
        _check_room(len(files), on_host, side, 4 if peak >= 0 and not schema else 1)
    notes: list[str] = []
    classes = [name for own in mine for name in own.classes]
    if numeric:
        labels = []
    elif schema:
        labels = [str(label) for label in schema.classes("y", config.match_case)[1]]
    else:
        labels = _labels([*{*classes}] if world.sealed else classes, config, world.public, notes)

    def split(number: int, own: Listed) -> tuple[np.ndarray, np.ndarray]:
        y = _values(own.classes, task) if numeric else _numbers(own.classes, labels, config)
        if labels and (y < 0).any():
            raise InputError(
                f"Client '{found.names[number]}' has a class that privacy.schema lacks. List it."
            )
        if own.test is None:
            key = zlib.crc32(value_key(found.names[number]).encode(errors="replace"))
            return y, held_out(y, config.test_share, stream(seed, "test split", key), given.private)
        if own.test.all():
            raise InputError(
                f"Client '{found.names[number]}' has no train folder. Give it one; or leave it "
                "out, and add it later with 'aclmpi join'."
            )
        return y, own.test

    def client(number: int) -> Client:
        own = listed(folders[found.names[number]], root)
        (y, test), x = split(number, own), decoded(own.files, side, float_factor(peak), framing)
        return Client(x[~test], y[~test], x[test], y[test])

    read = Reader(lambda wanted: [client(number) for number in wanted])
    with world.agreement():
        clients = read(found.mine)
    tested: list[Tested] = [
        (int(number), str(own.files[i].relative_to(root)), None)
        for number, own in zip(found.mine, mine, strict=True)
        for i in np.flatnonzero(split(number, own)[1])
    ]
    every = (file for number in found.mine for file in everything(found.names[number]))
    others = [str(file.relative_to(root)) for file in every if not is_image(file)]
    told = [] if world.sealed else world.allgather(others)
    if skipped := sorted(name for part in told for name in part):
        notes.insert(0, f"Skipped, as not images: {listing(skipped, 3)}.")
    if count := sum(world.public.allgather(sum(own.test is not None for own in mine))):
        notes.append(
            f"The folders give the split of {count:,} of {len(found.names):,} clients. Validation "
            "images are for training where there is a test folder, and else for testing."
        )
    return LoadedClients(
        found.names,
        found.owners,
        clients,
        read,
        found.movable,
        None if numeric else labels,
        task,
        levels=(0, 255) if schema else None,
        ends=schema.needed_range("y") if schema and numeric else None,
        reader={"float_factor": float_factor(peak)} if peak >= 0 else {},
        notes=notes,
        tested=tested,
    )


def read_new(
    path: Path, config: DataConfig, encoding: Encoding, labelled: bool, given: SourceOverrides
) -> NewData:
    """One image or a folder of them; with labels, a folder of the form class/file."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Name an image or a folder of images.")
    y = None
    if labelled:
        files, classes, _ = listed([path])
        if encoding.task.has_classes:
            y = _numbers(classes, encoding.labels, config)
        else:
            y = _values(classes, type(encoding.task))
        if encoding.labels and (y < 0).any():
            raise InputError(
                f"{path / classes[y.argmin()]}: the run knows the classes "
                f"{listing(encoding.labels, 10)}. Rename or remove that folder, or train again."
            )
    else:
        files = list(filter(is_image, files_below(path))) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path} holds no images. Use the endings {listing(SUFFIXES, 20)}.")
    side = given.framing.side if given.framing else config.image_size
    _check_room(len(files), len(files), side, 1)
    ids = [str(file.relative_to(path)) if path.is_dir() else file.name for file in files]
    x = decoded(files, side, encoding.reader.get("float_factor"), given.framing)
    return NewData(x, y, "file", ids)


def _labels(classes: list[str], config: DataConfig, world: World, notes: list[str]) -> list[str]:
    """Collective: one spelling of each class, in order."""
    counts: Counter[str] = sum(world.allgather(Counter(classes)), Counter())
    by_key = {value_key(name, config.match_case): name for name in sorted(counts, reverse=True)}
    if merged := sorted(name for name in counts if name not in by_key.values()):
        notes.append(
            f"Letter case is ignored in the classes {listing(merged)} (see data.match_case)."
        )
    if usual := one_yes_and_no({key: counts[name] for key, name in by_key.items()}):
        by_key = {key: by_key.get(key, key) for key in usual.values()}
        notes.append(f"The classes {listing(sorted(usual))} are read as just no and yes.")
    return [by_key[key] for key in sorted(by_key, key=natural_order)]


def _numbers(classes: list[str], labels: list[str], config: DataConfig) -> np.ndarray:
    places = places_of([value_key(name, config.match_case) for name in labels])
    return np.array([places.get(value_key(name, config.match_case), -1) for name in classes])


def _values(folders: list[str], task: type[Task]) -> np.ndarray:
    """Return the numbers to predict, which are the names of the images' folders."""
    if wrong := sorted(
        {n for n in folders if not re.fullmatch(r"-?\d{1,20}(\.\d+)?", value_key(n))}
    ):
        raise InputError(
            f"data.task is {task.name}, and the folder '{wrong[0]}' is not named by a number. "
            "Name each after its images' value, such as 42.5."
        )
    values = np.array([float(value_key(name)) for name in folders])
    first_fault = task.first_fault(values)
    if first_fault:
        row, fault = first_fault
        raise InputError(f"The folder '{folders[row]}' cannot name a target. {fault.rule}")
    return values


def _check_room(count: int, on_host: int, side: int, depth: int) -> None:
    each, fix = side * side * 3 * depth, "Use more hosts, or a smaller data.image_size"
    if count * each > MAX_BYTES:
        raise InputError(
            f"{count:,} images of {side}×{side} take {count * each / 2**30:,.1f} GiB, over the "
            "limit of 8 GiB a rank. Use more ranks, or a smaller data.image_size."
        )
    check_room(COPIES * on_host * each, f"{on_host:,} images of {side}×{side}", fix)
