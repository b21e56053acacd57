"""`source: images`: folders of the form client/class/file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import Client, LoadedClients, Reader, SourceOverrides, TestOrigin
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.images.folders import (
    SUFFIXES,
    ImageList,
    find_client_folders,
    is_image,
    list_images,
)
from aclmpi.data.images.pixels import (
    NO_FLOATS,
    WHITE,
    choose_float_factor,
    find_float_peak,
    read_images,
)
from aclmpi.data.images.targets import agree_on_classes, number_classes, parse_folder_numbers
from aclmpi.data.names import value_key
from aclmpi.data.partitioning.holdout import choose_test_examples
from aclmpi.data.schema import Schema
from aclmpi.data.sources.folders import ClientEntry, files_below, place_clients
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.memory import check_room
from aclmpi.tasks.registry import configured_task, inferred_task
from aclmpi.tasks.task import Task

MAX_BYTES_A_RANK = 2**33
# The copies of its pixels that a rank holds while it sorts them into training and test examples.
COPIES = 3
MAX_NAMED_FILES = 3

FLOAT_PEAK = Label("the largest floating-point pixel", Content.SCHEMA)
IMAGE_COUNT = Label("a rank's number of images", Content.SIZES)
SKIPPED_FILES = Label("the paths of files that are no images", Content.PER_ROW)
SPLIT_CLIENT_COUNT = Label("how many clients have folders for testing", Content.PUBLIC)


def load(config: DataConfig, seed: int, world: World, overrides: SourceOverrides) -> LoadedClients:
    """Read this rank's clients. Every rank must call it."""
    assert config.path
    root = config.path
    schema = overrides.schema
    task = configured_task(config) or inferred_task(from_numbers=False)
    if schema:
        schema.require({"y": "the classes" if task.has_classes else "[lowest, highest]"})

    placement = place_clients(root, _scan, "client/class/file folders", world)
    own_names = [placement.names[number] for number in placement.mine]
    with world.agreement():
        folders = find_client_folders(root)
        own_images = [list_images(folders[name], root) for name in own_names]

    files = [file for images in own_images for file in images.files]
    float_factor = _agree_on_float_factor(files, schema, world)
    on_host = sum(world.aggregator.collect_on_host(IMAGE_COUNT, len(files)))
    with world.agreement():
        has_floats = float_factor is not None and not schema
        _check_room(len(files), on_host, side=_side(config, overrides), has_floats=has_floats)
    classes, class_notes = _find_classes(own_images, task, config, schema, world)

    source = _ImageClients(
        names=placement.names,
        folders=folders,
        task=task,
        classes=classes,
        float_factor=float_factor,
        config=config,
        overrides=overrides,
        seed=seed,
    )
    read = Reader(source.read_clients)
    with world.agreement():
        clients = read(placement.mine)

    own_folders = [folder for name in own_names for folder in folders[name]]
    notes = _skipped_files_notes(own_folders, root, world)
    notes += class_notes
    notes += _given_split_notes(own_images, len(placement.names), world)
    return LoadedClients(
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
        notes=notes,
        tested=source.test_origins(placement.mine, own_images, root),
    )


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
            raise InputError(f"{path} holds no images. Use the endings {listing(SUFFIXES, 20)}.")

    side = _side(config, overrides)
    _check_room(len(files), len(files), side=side, has_floats=False)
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
        images = list_images(self.folders[name], self.config.path)
        y = self._targets(name, images)
        is_test = self._choose_test_images(name, images, y)
        x = read_images(
            images.files,
            _side(self.config, self.overrides),
            float_factor=self.float_factor,
            framing=self.overrides.framing,
        )
        return Client.from_split(x, y, is_test)

    def _targets(self, name: str, images: ImageList) -> np.ndarray:
        if not self.task.has_classes:
            return parse_folder_numbers(images.classes, self.task)
        y = number_classes(images.classes, self.classes, match_case=self.config.match_case)
        if (y < 0).any():
            raise InputError(f"Client '{name}' has a class that privacy.schema lacks. List it.")
        return y

    def _choose_test_images(self, name: str, images: ImageList, y: np.ndarray) -> np.ndarray:
        """Return a mask of a client's test images: as its folders say, or else drawn."""
        if images.is_test is None:
            return choose_test_examples(
                y,
                value_key(name),
                share=self.config.test_share,
                seed=self.seed,
                private=self.overrides.private,
            )
        if images.is_test.all():
            raise InputError(
                f"Client '{name}' has no train folder. Give it one; or leave it "
                "out, and add it later with 'aclmpi join'."
            )
        return images.is_test


def _scan(root: Path) -> list[ClientEntry]:
    """List the clients below `root`, each with its number of files as its size."""
    entries = []
    for name, folders in find_client_folders(root).items():
        file_count = sum(1 for folder in folders for _ in files_below(folder))
        entries.append(ClientEntry(name=name, path=folders[0], size=file_count))
    return entries


def _side(config: DataConfig, overrides: SourceOverrides) -> int:
    """Return the side, in pixels, of the squares that images are resized to."""
    return overrides.framing.side if overrides.framing else config.image_size


def _agree_on_float_factor(files: list[Path], schema: Schema | None, world: World) -> float | None:
    """Return what multiplies floating-point pixels, or None if no rank's `files` have any."""
    if schema:
        # No range may be read from the pixels, so they are taken to run from 0 to 1.
        return choose_float_factor(peak=1.0)
    peak = float(world.aggregator.max(FLOAT_PEAK, np.array([find_float_peak(files)]))[0])
    return None if peak == NO_FLOATS else choose_float_factor(peak)


def _find_classes(
    own_images: list[ImageList],
    task: type[Task],
    config: DataConfig,
    schema: Schema | None,
    world: World,
) -> tuple[list[str], list[str]]:
    """Return the classes, from the schema or else from all ranks' folders, and notes on them."""
    if not task.has_classes:
        return [], []
    if schema:
        declared = schema.classes("y", match_case=config.match_case)
        return [str(label) for label in declared.labels], []
    folder_names = [name for images in own_images for name in images.classes]
    return agree_on_classes(folder_names, world, match_case=config.match_case)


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


def _skipped_files_notes(own_folders: list[Path], root: Path, world: World) -> list[str]:
    """Return a note that names all ranks' files that are no images, if they may be named."""
    if not world.aggregator.permits(SKIPPED_FILES):
        return []
    files = (file for folder in own_folders for file in files_below(folder))
    own = [str(file.relative_to(root)) for file in files if not is_image(file)]
    by_rank = world.aggregator.collect(SKIPPED_FILES, own)
    skipped = sorted(name for names in by_rank for name in names)
    if not skipped:
        return []
    return [f"Skipped, as not images: {listing(skipped, MAX_NAMED_FILES)}."]


def _given_split_notes(own_images: list[ImageList], client_count: int, world: World) -> list[str]:
    """Return a note on how many clients' folders give their split, if any do."""
    own_count = sum(images.is_test is not None for images in own_images)
    count = sum(world.aggregator.collect(SPLIT_CLIENT_COUNT, own_count))
    if count == 0:
        return []
    return [
        f"The folders give the split of {count:,} of {client_count:,} clients. Validation "
        "images are for training where there is a test folder, and else for testing."
    ]


def _check_room(on_rank: int, on_host: int, *, side: int, has_floats: bool) -> None:
    """Refuse more images than this rank may hold, or than its host has the memory for."""
    bytes_a_value = 4 if has_floats else 1
    image_bytes = side * side * 3 * bytes_a_value
    if on_rank * image_bytes > MAX_BYTES_A_RANK:
        raise InputError(
            f"{on_rank:,} images of {side}×{side} take {on_rank * image_bytes / 2**30:,.1f} GiB, "
            "over the limit of 8 GiB a rank. Use more ranks, or a smaller data.image_size."
        )
    check_room(
        COPIES * on_host * image_bytes,
        f"{on_host:,} images of {side}×{side}",
        "Use more hosts, or a smaller data.image_size",
    )
