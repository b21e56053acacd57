"""`source: images`: folders of the form client/class/file."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.budget import MemoryBudget
from aclmpi.data.clients import Client, LoadedClients, Reader, SourceOverrides, TestOrigin
from aclmpi.data.common_format import check_classes_are_named
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.images.folders import (
    SUFFIXES,
    ImageList,
    find_client_folders,
    is_image,
    list_images,
)
from aclmpi.data.images.pixels import (
    MAX_UNIT_PEAK,
    NO_FLOATS,
    WHITE,
    choose_float_factor,
    find_float_peak,
    read_images,
)
from aclmpi.data.images.targets import agree_on_classes, number_classes, parse_folder_numbers
from aclmpi.data.names import value_key
from aclmpi.data.partitioning.holdout import choose_test_examples
from aclmpi.data.partitioning.secret_split import SplitSecret, load_split_secret
from aclmpi.data.schema import Schema
from aclmpi.data.sources.folders import ClientEntry, files_below, place_clients
from aclmpi.data.spool import Inputs, concatenate_inputs
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import LONG_LISTING, InputError, listing
from aclmpi.storage.files import checksum
from aclmpi.tasks.registry import configured_task, inferred_task
from aclmpi.tasks.task import Task

# Where all images must be in memory, as under privacy.
MAX_BYTES_A_RANK = 2**33
MAX_NAMED_FILES = 3

FLOAT_RANGE = Label("whether there are floating-point pixels, and any above 2", Content.SCHEMA)
IMAGE_COUNT = Label("a rank's number of images", Content.SIZES)
SKIPPED_FILES = Label("the paths of files that are no images", Content.PER_ROW)
SPLIT_CLIENT_COUNT = Label("how many clients have folders for testing", Content.PUBLIC)


def load(config: DataConfig, seed: int, world: World, overrides: SourceOverrides) -> LoadedClients:
    """Read this rank's clients. Every rank must call it."""
    assert config.path
    root = config.path
    schema = overrides.schema
    private = overrides.private
    task = configured_task(config) or inferred_task(from_numbers=False)
    if schema:
        schema.require({"y": "the classes" if task.has_classes else "[lowest, highest]"})

    placement = place_clients(root, _scan, "client/class/file folders", world)
    own_names = [placement.names[number] for number in placement.mine]
    with world.agreement():
        folders = find_client_folders(root)
        own_images = [list_images(folders[name], root, private=private) for name in own_names]
        secret = load_split_secret(seed) if private else None

    files = [file for images in own_images for file in images.files]
    float_factor = _agree_on_float_factor(files, schema, world)
    on_host = _count_on_host(len(files), world)
    with world.agreement():
        has_floats = float_factor is not None and not schema
        side = _side(config, overrides)
        _check_room(len(files), on_host, overrides.budget, side=side, has_floats=has_floats)
    classes, class_notes = _find_classes(own_images, task, config, overrides, world)

    source = _ImageClients(
        names=placement.names,
        folders=folders,
        task=task,
        classes=classes,
        float_factor=float_factor,
        config=config,
        overrides=overrides,
        seed=seed,
        secret=secret,
        min_count=world.aggregator.min_count,
    )
    read = Reader(source.read_clients)
    with world.agreement():
        clients = read(placement.mine)
        own_folders = [folder for name in own_names for folder in folders[name]]
        skipped = _find_other_files(own_folders, root)

    loaded = LoadedClients(
        names=placement.names,
        owners=placement.owners,
        clients=clients,
        read=read,
        movable=placement.movable,
        labels=classes if task.has_classes else None,
        task=task,
        levels=(0, WHITE) if schema else None,
        ends=schema.needed_range("y") if schema and not task.has_classes else None,
        reader={} if float_factor is None else {"float_factor": float_factor},
        notes=class_notes,
        split_fingerprint=secret.fingerprint if secret else None,
    )
    split_count = sum(images.is_test is not None for images in own_images)
    if overrides.guards_rows:
        notes = _skipped_files_notes(skipped) + _given_split_notes(split_count, len(clients))
        return replace(loaded, local_notes=notes)
    loaded = replace(loaded, tested=source.test_origins(placement.mine, own_images, root))
    return _with_everyones_notes(loaded, skipped, split_count, world)


def read_new(
    path: Path, config: DataConfig, encoding: Encoding, labelled: bool, overrides: SourceOverrides
) -> NewData:
    """Read one image or a folder of them; if `labelled`, a folder of the form class/file."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Name an image or a folder of images.")
    y = None
    if labelled:
        images = list_images([path])
        files = images.files
        y = _new_targets(images.classes, path, encoding, match_case=config.match_case)
    else:
        files = list(filter(is_image, files_below(path))) if path.is_dir() else [path]
        if not files:
            raise InputError(
                f"{path} holds no images. Use the endings {listing(SUFFIXES, LONG_LISTING)}."
            )

    side = _side(config, overrides)
    _check_room(len(files), len(files), overrides.budget, side=side, has_floats=False)
    float_factor = encoding.reader.get("float_factor")
    x = read_images(files, side, float_factor=float_factor, framing=overrides.framing)
    top = path if path.is_dir() else path.parent
    return NewData(x=x, y=y, kind="file", ids=[str(file.relative_to(top)) for file in files])


@dataclass(frozen=True, kw_only=True)
class _ImageClients:
    """All that a rank needs in order to read any client that it sees."""

    names: list[str]  # of all clients
    folders: dict[str, list[Path]]  # by name, of the clients that this rank sees
    task: type[Task]
    classes: list[str]
    float_factor: float | None
    config: DataConfig
    overrides: SourceOverrides
    seed: int
    secret: SplitSecret | None  # under privacy
    min_count: int  # of a class at a client that names it

    def read_clients(self, numbers: np.ndarray) -> list[Client]:
        """Read and split the images of the clients with these numbers."""
        return [self._read_client(self.names[number]) for number in numbers]

    def test_origins(
        self, numbers: np.ndarray, image_lists: list[ImageList], root: Path
    ) -> list[TestOrigin]:
        """Return the file of each test image, of the clients with these numbers and images."""
        origins = []
        for number, images in zip(numbers.tolist(), image_lists, strict=True):
            name = self.names[number]
            is_test = self._choose_test_images(name, images, self._targets(name, images))
            for index in np.flatnonzero(is_test):
                file = str(images.files[index].relative_to(root))
                origins.append(TestOrigin(client=number, file=file, lines=None))
        return origins

    def _read_client(self, name: str) -> Client:
        images = list_images(self.folders[name], self.config.path, private=self.overrides.private)
        y = self._targets(name, images)
        is_test = self._choose_test_images(name, images, y)
        return Client.from_split(self._read_pixels(images.files), y, is_test)

    def _read_pixels(self, files: list[Path]) -> Inputs:
        side = _side(self.config, self.overrides)
        framing, budget = self.overrides.framing, self.overrides.budget
        pieces = []
        for rows in budget.pieces(len(files), _image_bytes(side, has_floats=True)):
            x = read_images(files[rows], side, float_factor=self.float_factor, framing=framing)
            pieces.append(budget.hold(x))
        return concatenate_inputs(pieces)

    def _targets(self, name: str, images: ImageList) -> np.ndarray:
        if not self.task.has_classes:
            return parse_folder_numbers(images.classes, self.task)
        y = number_classes(images.classes, self.classes, match_case=self.config.match_case)
        unknown = {images.classes[index] for index in np.flatnonzero(y < 0)}
        if unknown and self.overrides.schema:
            raise InputError(f"Client '{name}' has a class that privacy.schema lacks. List it.")
        check_classes_are_named(unknown, self.min_count)
        return y

    def _choose_test_images(self, name: str, images: ImageList, y: np.ndarray) -> np.ndarray:
        """Return a mask of a client's test images: as its folders say, or else drawn."""
        share = self.config.test_share
        if images.is_test is not None:
            if images.is_test.all() and not self.overrides.private:
                raise InputError(
                    f"Client '{name}' has no train folder. Give it one; or leave it "
                    "out, and add it later with 'aclmpi join'."
                )
            return images.is_test
        if self.secret is None:
            return choose_test_examples(y, value_key(name), share=share, seed=self.seed)
        # By content and not by path, since one more image may renumber the other files.
        contents = (
            f"{checksum(file)} {folder_name}".encode(errors="backslashreplace")
            for file, folder_name in zip(images.files, images.classes, strict=True)
        )
        return self.secret.coins(value_key(name), contents) < share


def _scan(root: Path) -> list[ClientEntry]:
    """List the clients below `root`, each with its number of files as its size."""
    entries = []
    for name, folders in find_client_folders(root).items():
        file_count = sum(1 for folder in folders for _ in files_below(folder))
        entries.append(ClientEntry(name=name, path=folders[0], size=file_count))
    return entries


def _side(config: DataConfig, overrides: SourceOverrides) -> int:
    """Return the side, in pixels, of the squares that images are resized to."""
    assert config.image_size
    return overrides.framing.side if overrides.framing else config.image_size


def _agree_on_float_factor(files: list[Path], schema: Schema | None, world: World) -> float | None:
    """Return what multiplies floating-point pixels, or None if no rank's `files` have any."""
    if schema:
        # No range may be read from the pixels, so they are taken to run from 0 to 1.
        return choose_float_factor(peak=1.0)
    # The peak is one image's own, so only its kind is sent: none, up to about 1, or beyond that.
    own_peak = find_float_peak(files)
    if own_peak != NO_FLOATS:
        own_peak = MAX_UNIT_PEAK if own_peak <= MAX_UNIT_PEAK else np.inf
    peak = float(world.aggregator.max(FLOAT_RANGE, np.array([own_peak]))[0])
    return None if peak == NO_FLOATS else choose_float_factor(peak)


def _count_on_host(own_count: int, world: World) -> int:
    """Return the images of all ranks on this host, or just this rank's if sizes are secret."""
    if not world.aggregator.permits(IMAGE_COUNT):
        return own_count
    return sum(world.aggregator.collect_on_host(IMAGE_COUNT, own_count))


def _find_classes(
    own_images: list[ImageList],
    task: type[Task],
    config: DataConfig,
    overrides: SourceOverrides,
    world: World,
) -> tuple[list[str], list[str]]:
    """Return the classes, from the schema or else from all ranks' folders, and notes on them."""
    if not task.has_classes:
        return [], []
    if overrides.schema:
        declared = overrides.schema.classes("y", match_case=config.match_case)
        return [str(label) for label in declared.labels], []
    names_by_client = [images.classes for images in own_images]
    return agree_on_classes(
        names_by_client, world, match_case=config.match_case, guards_rows=overrides.guards_rows
    )


def _new_targets(
    folder_names: list[str], path: Path, encoding: Encoding, *, match_case: bool
) -> np.ndarray:
    """Return the targets of further images below `path`, whose classes the run must know."""
    if not encoding.task.has_classes:
        return parse_folder_numbers(folder_names, type(encoding.task))
    y = number_classes(folder_names, encoding.labels, match_case=match_case)
    if (y < 0).any():
        raise InputError(
            f"{path / folder_names[y.argmin()]}: the run knows the classes "
            f"{listing(encoding.labels, 10)}. Rename or remove that folder, or train again."
        )
    return y


def _find_other_files(folders: list[Path], root: Path) -> list[str]:
    """Return the paths, from `root`, of the files in these folders that are no images."""
    files = (file for folder in folders for file in files_below(folder))
    return [str(file.relative_to(root)) for file in files if not is_image(file)]


def _with_everyones_notes(
    loaded: LoadedClients, own_skipped: list[str], own_split_count: int, world: World
) -> LoadedClients:
    """Return the clients with notes on all ranks' skipped files and given splits."""
    skipped_by_rank = world.aggregator.collect(SKIPPED_FILES, own_skipped)
    skipped = [path for paths in skipped_by_rank for path in paths]
    split_count = sum(world.aggregator.collect(SPLIT_CLIENT_COUNT, own_split_count))
    split_notes = _given_split_notes(split_count, len(loaded.names))
    return replace(loaded, notes=_skipped_files_notes(skipped) + loaded.notes + split_notes)


def _skipped_files_notes(skipped: list[str]) -> list[str]:
    if not skipped:
        return []
    return [f"Skipped, as not images: {listing(sorted(skipped), MAX_NAMED_FILES)}."]


def _given_split_notes(count: int, client_count: int) -> list[str]:
    """Return a note on how many clients' folders give their split, if any do."""
    if count == 0:
        return []
    return [
        f"The folders give the split of {count:,} of {client_count:,} clients. Validation "
        "images are for training where there is a test folder, and else for testing."
    ]


def _image_bytes(side: int, *, has_floats: bool) -> int:
    bytes_a_value = 4 if has_floats else 1
    return side * side * 3 * bytes_a_value


def _check_room(
    on_rank: int, on_host: int, budget: MemoryBudget, *, side: int, has_floats: bool
) -> None:
    """Refuse more images than this rank may hold, or than its host has the room for."""
    image_bytes = _image_bytes(side, has_floats=has_floats)
    if not budget.is_limited and on_rank * image_bytes > MAX_BYTES_A_RANK:
        raise InputError(
            f"{on_rank:,} images of {side}×{side} take {on_rank * image_bytes / 2**30:,.1f} GiB, "
            "over the limit of 8 GiB a rank. Use more ranks, or a smaller data.image_size."
        )
    budget.check_room(
        on_host * image_bytes,
        f"{on_host:,} images of {side}×{side}",
        "Use more hosts, or a smaller data.image_size",
    )
