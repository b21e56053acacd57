"""Finding a LEAF data set's files, and drawing some of its users as clients."""

import zlib
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import (
    Client,
    LoadedClients,
    Reader,
    SourceOverrides,
    check_client_count,
    held_out,
)
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.features.vocabulary import Vocabulary, learn_vocabulary
from aclmpi.data.names import natural_order
from aclmpi.data.sources import arrays
from aclmpi.data.sources.catalogue import data_home
from aclmpi.data.sources.folders import visible
from aclmpi.data.sources.leaf.files import CLASSES, count_examples, kind_of, read_users
from aclmpi.distributed.placement import place
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.seeding import stream

TWEET_TOKENS = 25
Labelled = tuple[np.ndarray, np.ndarray]


class Listed(NamedTuple):
    path: Path
    size: int


class Draw(NamedTuple):
    """The chosen users in order, and where their examples are. `test` is None if not split."""

    train: dict[str, Listed]
    test: dict[str, Listed] | None
    note: str


def load(config: DataConfig, seed: int, world: World, given: SourceOverrides) -> LoadedClients:
    check_client_count(config.clients)
    drawn = world.public.on_root(lambda: _draw(config, seed))
    names = list(drawn.train)
    owners = place([listed.size for listed in drawn.train.values()], world.size)
    files = {entry.path for index in (drawn.train, drawn.test or {}) for entry in index.values()}
    movable = all(world.public.allgather(all(path.exists() for path in files)))
    raw = Reader(
        lambda numbers: _clients([names[i] for i in numbers], drawn, config, seed, world.sealed)
    )
    with world.agreement():
        clients = raw(np.flatnonzero(owners == world.rank))
    labels, notes = list(range(CLASSES[config.source])), [drawn.note]
    if config.source == "femnist":
        return LoadedClients(
            names, owners, clients, raw, movable, labels, levels=(0, 1), notes=notes
        )

    words = given.text or _vocabulary(clients, config, world, given)

    def encoded(users: list[Client]) -> list[Client]:
        return [
            c._replace(x_train=words.encoded(c.x_train), x_test=words.encoded(c.x_test))
            for c in users
        ]

    read, reader = (
        Reader(lambda numbers: encoded(raw(numbers)), raw.seconds),
        {"text": asdict(words)} if isinstance(words, Vocabulary) else {},
    )
    return LoadedClients(
        names,
        owners,
        encoded(clients),
        read,
        movable,
        labels,
        scaled=True,
        reader=reader,
        notes=notes,
    )


def _vocabulary(
    clients: list[Client], config: DataConfig, world: World, given: SourceOverrides
) -> Vocabulary:
    length = config.tokens or TWEET_TOKENS
    if given.schema:
        given.schema.require({"x": "the words to look for"})
        return Vocabulary.of(given.schema.values("x"), length)
    texts = (text for client in clients for text in client.x_train)
    if not (words := learn_vocabulary(texts, length, world.public)).words:
        raise InputError(
            "No word occurs twice in the clients' training tweets, so nothing can be learnt from "
            "them. Raise data.clients or data.min_size."
        )
    return words


def _clients(
    users: list[str], drawn: Draw, config: DataConfig, seed: int, blind: bool
) -> list[Client]:
    train = _read(drawn.train, users, config.source)
    test = _read(drawn.test or {}, users, config.source)
    clients = []
    for name in users:
        x, y = train[name]
        if drawn.test is None:
            rng = stream(seed, "test split", zlib.crc32(name.encode(errors="replace")))
            held = held_out(y, config.test_share, rng, blind)
            clients.append(Client(x[~held], y[~held], x[held], y[held]))
        else:
            clients.append(Client(x, y, *test.get(name, (x[:0], y[:0]))))
    return clients


def read_new(
    path: Path, config: DataConfig, encoding: Encoding, labelled: bool, given: SourceOverrides
) -> NewData:
    """Examples are numbered user by user."""
    if kind_of(path, config.source) is None:
        if config.source == "femnist":
            return arrays.read_new(path, config, encoding, labelled, given)
        raise InputError(f"{path} is no .json or .csv file. Give tweets as the run read them.")
    users = read_users(path, config.source)
    sizes = [len(rows.x) for rows in users.values()]
    if not any(sizes):
        raise InputError(f"{path} has no examples. Give a file that has some.")
    x, y = np.concatenate([rows.x for rows in users.values()]), None
    if labelled:
        y = np.concatenate([_labels(rows.y, path, user) for user, rows in users.items()])
    if text := given.text or encoding.text:
        x = text.encoded(x)
    return NewData(x, y, "row", list(range(len(x))), np.repeat(np.array([*users], object), sizes))


def _labels(y: np.ndarray | None, path: Path, user: str) -> np.ndarray:
    if y is None:
        raise InputError(f"{path}: user '{user}' has no 'y'. Give a label for each example.")
    return y


def _read(index: dict[str, Listed], users: list[str], source: str) -> dict[str, Labelled]:
    """Opens only the files that have some of `users`."""
    by_file: dict[Path, set[str]] = {}
    for user in filter(index.__contains__, users):
        by_file.setdefault(index[user].path, set()).add(user)
    found = {}
    for path, wanted in by_file.items():
        there = read_users(path, source, wanted)
        for user in sorted(wanted):
            if (count := len(there[user].x) if user in there else 0) != index[user].size:
                raise InputError(
                    f"{path} lists {index[user].size} examples of user '{user}', and holds "
                    f"{count}. Correct 'num_samples', or remove it."
                )
            found[user] = there[user].x, _labels(there[user].y, path, user)
    return found


def _draw(config: DataConfig, seed: int) -> Draw:
    train_files, test_files = _locate(config)
    if test_files and config.test_share != DataConfig.model_fields["test_share"].default:
        raise InputError(
            f"data.test_share has no effect, since {test_files[0].parent} holds the test "
            "examples. Remove it, or set data.path to files that are not split."
        )
    train, test = _index(train_files, config.source), _index(test_files, config.source)
    if test_files and not train.keys() & test.keys():
        raise InputError(
            f"No user of {train_files[0].parent} has examples in {test_files[0].parent}. "
            "Split by sample (LEAF's -t sample), or set data.path to the first folder."
        )
    users = sorted(user for user, listed in train.items() if listed.size >= config.min_size)
    enough = f" with {config.min_size:,} examples or more" * (config.min_size > 1)
    by_default = config.clients == DataConfig.model_fields["clients"].default
    if not users or (len(users) < config.clients and not by_default):
        raise InputError(
            f"data.clients is {config.clients:,}, and {config.source} has {len(users):,} "
            f"users{enough} in {train_files[0].parent}. Lower data.clients or data.min_size, or "
            "add files."
        )
    places = stream(seed, "users").permutation(len(users))[: config.clients]
    chosen = sorted((users[i] for i in places), key=natural_order)
    return Draw(
        {user: train[user] for user in chosen},
        {user: test[user] for user in chosen if user in test} if test_files else None,
        f"The clients are {len(chosen):,} of the {len(users):,} users{enough} (see data.clients).",
    )


def _index(files: list[Path], source: str) -> dict[str, Listed]:
    index: dict[str, Listed] = {}
    for path in files:
        if not (sizes := count_examples(path, source)) and len(files) == 1:
            raise InputError(f"{path} has no examples. Replace it with a whole copy.")
        for user, size in sizes.items():
            if user in index:
                raise InputError(
                    f"User '{user}' is in both {index[user].path} and {path}. "
                    "Remove one file, or set data.path to the other."
                )
            index[user] = Listed(path, size)
    return index


def _locate(config: DataConfig) -> tuple[list[Path], list[Path]]:
    """The training and the test files; or files that are not split, and none."""
    source, root = config.source, config.path or data_home() / config.source

    def files(folder: Path) -> list[Path]:
        return [path for path in visible(folder) if kind_of(path, source)]

    if root.is_file() and kind_of(root, source):
        return [root], []
    for folder in (root, root / "data", root / source, root / source / "data"):
        train, test = files(folder / "train"), files(folder / "test")
        if train and test:
            return train, test
        if train or test:
            raise InputError(
                f"{folder / ('test' if train else 'train')} holds no files of {source}. Copy them "
                f"there, or set data.path to {(train or test)[0].parent}, which is then split."
            )
        if whole := files(folder) or files(folder / "all_data"):
            # Sentiment140's archive also has 498 tweets of other users, labelled by hand.
            return [f for f in whole if not f.name.startswith("testdata.manual")] or whole, []
    wanted = ".json or .csv" if source == "sent140" else ".json"
    problem = f"holds no {wanted} files" if root.exists() else "does not exist"
    raise InputError(
        f"{root} {problem}. aclmpi cannot download {source}: make its files with LEAF "
        "(github.com/TalwalkarLab/leaf), and set data.path to the folder that has train/ and test/."
    )
