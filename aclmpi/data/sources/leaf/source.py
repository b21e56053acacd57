"""`source: femnist` and `source: sent140`: some of a LEAF data set's users as clients."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import (
    Client,
    LoadedClients,
    Reader,
    SourceOverrides,
    check_client_count,
)
from aclmpi.data.features.cache import example_key
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.features.vocabulary import Vocabulary, learn_client_vocabulary
from aclmpi.data.partitioning.holdout import choose_test_examples
from aclmpi.data.partitioning.resplitting import split_by_fold
from aclmpi.data.partitioning.secret_split import SplitSecret, load_split_secret
from aclmpi.data.schema import Schema
from aclmpi.data.sources import arrays
from aclmpi.data.sources.leaf.files import CLASSES, UserExamples, file_format, read_users
from aclmpi.data.sources.leaf.users import DrawnUsers, UserLocation, draw_users
from aclmpi.data.sources.texts import with_encoded_texts
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.placement import place
from aclmpi.distributed.world import World
from aclmpi.errors import InputError

# The length of an encoded tweet, unless `data.tokens` says otherwise.
TWEET_TOKENS = 25

DRAWN_USERS = Label("the users' names, files and numbers of examples", Content.SIZES)
USER_NAMES = Label("the names of the drawn users", Content.PUBLIC)
SEES_ALL_FILES = Label("whether a host has all the users' files", Content.PUBLIC)


def load(config: DataConfig, seed: int, world: World, overrides: SourceOverrides) -> LoadedClients:
    """Draw users as clients, and read this rank's. Every rank must call it."""
    check_client_count(config.clients)
    private = overrides.private
    if overrides.guards_rows:
        users = _draw_on_every_rank(config, seed, world, private=private)
    else:
        users = world.aggregator.on_root(DRAWN_USERS, partial(draw_users, config, seed))
    loads = [1 if private else location.size for location in users.train.values()]
    owners = place(loads, world.size)
    sees_all_files = all(path.exists() for path in users.files())
    movable = all(world.aggregator.collect(SEES_ALL_FILES, sees_all_files))

    with world.agreement():
        secret = load_split_secret(seed) if private and users.test is None else None
        source = _UserClients(users=users, config=config, seed=seed, private=private, secret=secret)
        read = Reader(source.read_clients)
        clients = read(np.flatnonzero(owners == world.rank))
    loaded = LoadedClients(
        names=list(users.train),
        owners=owners,
        clients=clients,
        read=read,
        movable=movable,
        labels=list(range(CLASSES[config.source])),
        # Under privacy the number of users may be a secret.
        notes=[] if private else [users.note],
        local_notes=[users.note] if private and world.is_root else [],
        split_fingerprint=secret.fingerprint if secret else None,
    )
    if config.source == "femnist":
        return replace(loaded, levels=(0, 1))

    if overrides.fold:  # before the vocabulary is learnt from the training tweets
        loaded = split_by_fold(loaded, overrides.fold, world.rank)
    length = config.tokens or TWEET_TOKENS
    encoder = overrides.text or _choose_vocabulary(loaded.clients, length, overrides.schema, world)
    return with_encoded_texts(loaded, encoder)


def read_new(
    path: Path, config: DataConfig, encoding: Encoding, labelled: bool, overrides: SourceOverrides
) -> NewData:
    """Read a file of further examples, numbered user by user. FEMNIST also takes NumPy files."""
    if file_format(path, config.source) is None:
        if config.source == "femnist":
            return arrays.read_new(path, config, encoding, labelled, overrides)
        raise InputError(f"{path} is no .json or .csv file. Give tweets as the run read them.")

    users = read_users(path, config.source)
    sizes = [len(examples.x) for examples in users.values()]
    if not any(sizes):
        raise InputError(f"{path} has no examples. Give a file that has some.")
    x = np.concatenate([examples.x for examples in users.values()])
    y = None
    if labelled:
        y = np.concatenate([_require_labels(users[user], path, user) for user in users])
    encoder = overrides.text or encoding.text
    if encoder:
        x = encoder.encode(x)
    user_of_example = np.repeat(np.array(list(users), object), sizes)
    return NewData(x=x, y=y, kind="row", ids=list(range(len(x))), clients=user_of_example)


def _draw_on_every_rank(
    config: DataConfig, seed: int, world: World, *, private: bool
) -> DrawnUsers:
    """Draw from this rank's own copy of the files, so that no size and no error is sent."""
    if private and config.min_size > 1:
        raise InputError(
            "data.min_size chooses users by their numbers of examples, which privacy keeps "
            "secret. Remove it."
        )
    with world.agreement():
        users = draw_users(config, seed, private=private)
    names = list(users.train)
    if any(other != names for other in world.aggregator.collect(USER_NAMES, names)):
        raise InputError(
            f"The hosts have different users of {config.source}. Copy the same files to all."
        )
    return users


@dataclass(frozen=True, kw_only=True)
class _UserClients:
    """All that a rank needs in order to read any of the drawn users."""

    users: DrawnUsers
    config: DataConfig
    seed: int
    private: bool
    secret: SplitSecret | None  # under privacy, if the files are not split

    def read_clients(self, numbers: np.ndarray) -> list[Client]:
        """Read the clients with these numbers, and split them unless their files are split."""
        all_names = list(self.users.train)
        names = [all_names[number] for number in numbers]
        source = self.config.source
        train = _read_labelled(names, self.users.train, source, private=self.private)
        test = _read_labelled(names, self.users.test or {}, source, private=self.private)

        clients = []
        for name in names:
            x, y = train[name]
            if self.users.test is None:
                clients.append(Client.from_split(x, y, self._choose_test_examples(name, x, y)))
            else:
                x_test, y_test = test.get(name, (x[:0], y[:0]))
                clients.append(Client(x_train=x, y_train=y, x_test=x_test, y_test=y_test))
        return clients

    def _choose_test_examples(self, name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        share = self.config.test_share
        if self.secret is None:
            return choose_test_examples(y, name, share=share, seed=self.seed)
        contents = (
            example_key(example) + f" {label}".encode() for example, label in zip(x, y, strict=True)
        )
        return self.secret.coins(name, contents) < share


def _read_labelled(
    users: list[str], index: dict[str, UserLocation], source: str, *, private: bool
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the inputs and labels of those `users` that `index` has. Opens only their files."""
    users_by_file: dict[Path, set[str]] = defaultdict(set)
    for user in users:
        if user in index:
            users_by_file[index[user].path].add(user)

    labelled = {}
    for path, wanted in users_by_file.items():
        found = read_users(path, source, wanted, private=private)
        for user in sorted(wanted):
            count = len(found[user].x) if user in found else 0
            if count != index[user].size:
                raise InputError(
                    f"{path} lists {index[user].size} examples of user '{user}', and holds "
                    f"{count}. Correct 'num_samples', or remove it."
                )
            labelled[user] = (found[user].x, _require_labels(found[user], path, user))
    return labelled


def _require_labels(examples: UserExamples, path: Path, user: str) -> np.ndarray:
    if examples.y is None:
        raise InputError(f"{path}: user '{user}' has no 'y'. Give a label for each example.")
    return examples.y


def _choose_vocabulary(
    clients: list[Client], length: int, schema: Schema | None, world: World
) -> Vocabulary:
    """Return the schema's words, or else learn them from the tweets. Every rank must call it."""
    if schema:
        schema.require({"x": "the words to look for"})
        return Vocabulary.from_words(schema.values("x"), length)
    texts_by_client = [np.asarray(client.x_train) for client in clients]
    vocabulary = learn_client_vocabulary(texts_by_client, length, world)
    if not vocabulary.words:
        raise InputError(
            "No word occurs twice in the clients' training tweets, so nothing can be learnt from "
            "them. Raise data.clients or data.min_size."
        )
    return vocabulary
