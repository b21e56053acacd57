"""Loading a run's clients from the user's data sets, of which every rank has its own copy."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.budget import MemoryBudget
from aclmpi.data.clients import Client, LoadedClients, Reader, SourceOverrides
from aclmpi.data.features.cache import example_key
from aclmpi.data.features.vocabulary import Vocabulary, learn_client_vocabulary
from aclmpi.data.images.pixels import WHITE
from aclmpi.data.names import value_key
from aclmpi.data.partitioning.holdout import choose_test_examples
from aclmpi.data.partitioning.resplitting import split_by_fold
from aclmpi.data.partitioning.secret_split import SplitSecret, load_split_secret
from aclmpi.data.schema import Schema
from aclmpi.data.sources.datasets.assignment import Assignment, assign_rows
from aclmpi.data.sources.datasets.index_lists import describe_overlap
from aclmpi.data.sources.datasets.inputs import IMAGE, NUMBERS, TEXT, InputFormat, kind_of
from aclmpi.data.sources.datasets.items import ItemReader
from aclmpi.data.sources.datasets.opening import GivenData
from aclmpi.data.sources.declared import (
    INPUT_RANGE,
    WORDS,
    Declared,
    find_declared,
    infer_task,
    without_scaling,
)
from aclmpi.data.sources.numpy_files import number_known_labels, parse_targets
from aclmpi.data.sources.texts import with_encoded_texts
from aclmpi.data.spool import Inputs, concatenate_inputs
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.placement import place
from aclmpi.distributed.world import World
from aclmpi.errors import InputError

# How many tokens of a text are read, where the data may not decide and `data.tokens` does not.
DECLARED_TOKENS = 64

CLIENT_NAMES = Label("the names of the clients in a rank's partition", Content.PUBLIC)
COPY_DIGESTS = Label("checksums of a rank's data sets and index lists", Content.STATISTIC)

RANDOM_WARNING = (
    "Warning: the data set draws random numbers. Each example is read once, alike on every rank, "
    "so a random transform is applied only once. To vary it in training, use train.augment."
)
UNCOMPARED_WARNING = (
    "Under privacy the ranks cannot compare their data sets or index lists. They must be the same "
    "on every rank."
)


def load(config: DataConfig, seed: int, world: World, overrides: SourceOverrides) -> LoadedClients:
    """Give the data sets' rows to clients, and read this rank's. Every rank must call it."""
    given = overrides.datasets
    assert given
    private = overrides.private
    with world.agreement():
        assignment = assign_rows(given, config, seed=seed, private=private)
        form = _choose_format(given, config, overrides)
    _check_ranks_agree(given, assignment, world)
    declared = find_declared(config, overrides.schema, of_inputs=_declared_of(form, overrides))

    sizes = [len(rows) for rows in assignment.train.values()]
    owners = place([1] * len(sizes) if private else sizes, world.size)
    mine = np.flatnonzero(owners == world.rank)
    with world.agreement():
        sample, _ = form.read(given.train, [0])
        secret = load_split_secret(seed) if private and assignment.test is None else None
        source = _DatasetClients(
            given=given,
            assignment=assignment,
            form=form,
            sample=sample,
            declared=declared,
            test_share=config.test_share,
            seed=seed,
            secret=secret,
            budget=overrides.budget,
        )
        read = Reader(source.read_clients)
        clients = read(mine)

    loaded = LoadedClients(
        names=list(assignment.train),
        owners=owners,
        clients=clients,
        read=read,
        movable=True,
        labels=declared.labels,
        task=declared.task or infer_task(clients, world),
        is_dealt=assignment.is_dealt,
        true_groups=assignment.true_groups,
        levels=(0, WHITE) if form.kind == IMAGE else declared.levels,
        ends=declared.ends,
        reader=_reading_rules(given, form),
        split_fingerprint=secret.fingerprint if secret else None,
    )
    loaded = _with_notes(loaded, given, assignment, world, overrides)
    if overrides.fold:  # here, since a vocabulary must not see the examples that it holds out
        shares_rows = assignment.test and describe_overlap(assignment.test)
        loaded = split_by_fold(
            loaded, overrides.fold, world.rank, uses_test_examples=not shares_rows
        )

    if form.kind == TEXT:
        encoder = overrides.text or _choose_vocabulary(loaded, config, overrides.schema, world)
        return with_encoded_texts(loaded, encoder)
    if not config.scale:
        return without_scaling(loaded, world, as_given=form.as_given)
    return loaded


@dataclass(frozen=True, kw_only=True)
class _DatasetClients:
    """All that a rank needs in order to read any client."""

    given: GivenData
    assignment: Assignment
    form: InputFormat
    sample: np.ndarray  # one stored input, whose shape all must have
    declared: Declared
    test_share: float
    seed: int
    secret: SplitSecret | None  # under privacy, if there are no test lists
    budget: MemoryBudget

    def read_clients(self, numbers: np.ndarray) -> list[Client]:
        """Read the clients with these numbers, and no other's rows."""
        all_names = list(self.assignment.train)
        names = [all_names[number] for number in numbers]
        count = sum(len(self.assignment.train[name]) for name in names)
        if self.assignment.test:
            count += sum(len(self.assignment.test[name]) for name in names)
        self.budget.check_room(
            count * self.sample.nbytes,
            f"{count:,} examples of shape {self.sample.shape[1:]}",
            "Use more hosts, or fewer or smaller examples",
        )
        return [self._read_client(name) for name in names]

    def _read_client(self, name: str) -> Client:
        x, y = self._read_rows(self.given.train, self.assignment.train[name])
        if self.assignment.test is None:
            return Client.from_split(x, y, self._choose_test_examples(name, x, y))
        tested = self.given.test or self.given.train
        x_test, y_test = self._read_rows(tested, self.assignment.test[name])
        return Client(x_train=x, y_train=y, x_test=x_test, y_test=y_test)

    def _read_rows(self, reader: ItemReader, rows: np.ndarray) -> tuple[Inputs, np.ndarray]:
        task, labels = self.declared.task, self.declared.labels
        if len(rows) == 0:
            return self.sample[:0], np.zeros((0, *(task.target_shape() if task else ())), np.int64)
        pieces = []
        targets = []
        for piece in self.budget.pieces(len(rows), self.sample.nbytes):
            x, of_piece = self.form.read(reader, rows[piece])
            if x.shape[1:] != self.sample.shape[1:]:
                where = f"{reader.name}[{rows[piece][0]}]"
                raise self.form.other_shape_error(where, x.shape[1:], self.sample.shape[1:])
            pieces.append(self.budget.hold(x))
            targets += of_piece

        y = reader.stack_targets(targets, rows)
        y = parse_targets(y, len(rows), task, where=f"The y of {reader.name}", rows=rows)
        if labels is not None:
            y = number_known_labels(y, labels, reader.name)
        return concatenate_inputs(pieces), y

    def _choose_test_examples(self, name: str, x: Inputs, y: np.ndarray) -> np.ndarray:
        key = value_key(name)
        if self.secret is None:
            return choose_test_examples(y, key, share=self.test_share, seed=self.seed)
        # As float64, since whether all of a client's targets are whole depends on the others.
        targets = y.astype(str if y.dtype.kind == "U" else np.float64).tolist()
        contents = (
            example_key(example) + f" {target!a}".encode()
            for example, target in zip(x, targets, strict=True)
        )
        return self.secret.coins(key, contents) < self.test_share


def _choose_format(given: GivenData, config: DataConfig, overrides: SourceOverrides) -> InputFormat:
    """Return how the inputs are to be stored. Refuse the keys that would have no effect on them."""
    kind = kind_of(given.first.x)
    framing = overrides.framing
    for key, is_set, suited in (
        ("data.image_size", config.image_size and not framing, IMAGE),
        ("data.tokens", config.tokens, TEXT),
        ("data.scale: false", not config.scale, NUMBERS),
    ):
        if is_set and kind != suited:
            raise InputError(f"{key} is for {suited}, and data.train yields {kind}. Remove it.")
    if config.memory and kind == TEXT:
        raise InputError(f"data.memory is not for {TEXT}, which data.train yields. Remove it.")
    side = framing.side if framing else config.image_size
    return InputFormat(kind=kind, side=side, framing=framing, as_given=overrides.as_given)


def _declared_of(form: InputFormat, overrides: SourceOverrides) -> str | None:
    """Return what `privacy.schema` must say of the inputs, if anything."""
    if form.kind == NUMBERS:
        return INPUT_RANGE
    return WORDS if form.kind == TEXT and not overrides.text else None


def _check_ranks_agree(given: GivenData, assignment: Assignment, world: World) -> None:
    """Refuse ranks with different clients; or different rows, where a checksum may be sent."""
    copies: list[Any]
    if world.aggregator.permits(COPY_DIGESTS):
        copies = world.aggregator.collect(COPY_DIGESTS, given.digest + assignment.digest())
    else:
        copies = world.aggregator.collect(CLIENT_NAMES, list(assignment.train))
    if any(copy != copies[0] for copy in copies):
        raise InputError(
            "The ranks have different data sets or partitions. Build the same ones on every "
            "rank: seed whatever draws them, and copy the same files to all hosts."
        )


def _reading_rules(given: GivenData, form: InputFormat) -> dict[str, Any]:
    """Return what a run stores in order to read further examples as it read these."""
    columns = given.train.columns
    rules: dict[str, Any] = {
        "dataset": {
            "kind": form.kind,
            "side": form.side,
            "columns": asdict(columns) if columns else None,
            "text": given.text_name,
        }
    }
    if form.kind == NUMBERS:  # an exported model takes its inputs with their axes as they came
        rules["given_shape"] = list(form.convert(given.first.x, given.train.name).shape)
    return rules


def _with_notes(
    loaded: LoadedClients,
    given: GivenData,
    assignment: Assignment,
    world: World,
    overrides: SourceOverrides,
) -> LoadedClients:
    notes = list(assignment.notes)
    if given.is_random:
        notes.append(RANDOM_WARNING)
    if not overrides.guards_rows:
        return replace(loaded, notes=notes)
    if world.size > 1 and not world.aggregator.permits(COPY_DIGESTS):
        notes.append(UNCOMPARED_WARNING)
    return replace(loaded, local_notes=notes if world.is_root else [])


def _choose_vocabulary(
    loaded: LoadedClients, config: DataConfig, schema: Schema | None, world: World
) -> Vocabulary:
    """Return the schema's words, or else learn them from the texts. Every rank must call it."""
    if schema:
        return Vocabulary.from_words(schema.values("x"), config.tokens or DECLARED_TOKENS)
    texts_by_client = [np.asarray(client.x_train) for client in loaded.clients]
    vocabulary = learn_client_vocabulary(texts_by_client, config.tokens, world)
    if not vocabulary.words:
        raise InputError(
            "No word occurs twice in the training texts, so nothing can be learnt from them. Add "
            "examples, or name a model.backbone."
        )
    return vocabulary
