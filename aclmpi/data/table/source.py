"""A table's rows as clients, each split into training and test examples."""

import dataclasses
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import (
    Client,
    LoadedClients,
    Reader,
    SourceOverrides,
    Tested,
    check_client_count,
    held_out,
)
from aclmpi.data.features.vocabulary import Vocabulary, learn_vocabulary
from aclmpi.data.names import column_key, natural_order, value_key
from aclmpi.data.sources.folders import Entry, file_size, share_out, visible
from aclmpi.data.table import subjects
from aclmpi.data.table.cells import Words, usual_spellings, words
from aclmpi.data.table.declared import declared, declared_task
from aclmpi.data.table.features import Share, Table
from aclmpi.data.table.files import read_sheet, table_stem
from aclmpi.data.table.leaks import leak_notes
from aclmpi.data.table.outcomes import find_outcome, labelled_rows
from aclmpi.data.table.parquet import parts_of
from aclmpi.data.table.profiling import Part, choose_features, spelling_notes
from aclmpi.data.table.sheets import Sheet
from aclmpi.distributed.placement import place
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.seeding import stream
from aclmpi.storage.files import checksum
from aclmpi.tasks.registry import configured_task

MAX_VALUES = 2**30
DECLARED_TOKENS = 64
TRAIN_WORDS = ("train", "training", "false", "no", "0")
TEST_WORDS = ("test", "testing", "true", "yes", "1")


class Layout(NamedTuple):
    names: list[str]
    owners: np.ndarray
    movable: np.ndarray | bool
    shares: Callable[[np.ndarray], list[Share]]  # the rows of the clients with some numbers
    notes: list[str]


def load(config: DataConfig, seed: int, world: World, given: SourceOverrides) -> LoadedClients:
    assert config.path and config.label
    schema = given.schema
    task = declared_task(schema, config) if schema else None
    if task:
        config = config.model_copy(update={"task": task.name})
    in_folder = any(world.public.allgather(_holds_clients(config)))
    names, owners, movable, rows_of, notes = (_from_folder if in_folder else _from_file)(
        config, world
    )
    began = time.perf_counter()
    with world.agreement():
        shares = rows_of(np.flatnonzero(owners == world.rank))
    seconds = time.perf_counter() - began
    sheets = [table.sheet for table, *_ in shares]
    candidates, ends = _feature_columns(sheets, config, world.public), None
    if schema:
        outcome, ends, features = declared(
            schema, candidates, config, bool(config.text) > bool(given.text)
        )
    else:
        outcome = find_outcome(shares, config, world, notes)
    needed = subjects.needed_for_training(shares, config, seed, world) if config.subject else []

    def targets(share: Share) -> np.ndarray:
        y = outcome.of(share[0])
        if schema and outcome.keys and (y < 0).any():
            problem = ", a class that privacy.schema lacks. List it, or correct the cell."
            raise share[0].sheet.fault(column_key(config.label or ""), y.argmin(), problem)
        return y[share[1]]

    def split_keys(share: Share) -> np.ndarray | None:
        if not config.subject:
            return None
        drawn = subjects.split_keys(share, config, seed)
        return drawn + np.isin(drawn, needed)  # past every bound

    def split(share: Share) -> Part:
        if config.test_column or (drawn := split_keys(share)) is None:
            return Part(
                *share, ~_test_rows(share, targets(share), names, config, seed, given.private)
            )
        return Part(*share, drawn >= config.test_share)

    with world.agreement():
        parts, own_targets = [split(share) for share in shares], list(map(targets, shares))
    if config.subject and config.test_column:
        subjects.check_sides(shares, [~part.training for part in parts], config, world)
    if not schema:
        features, found = choose_features(parts, candidates, config, world.public)
        notes += found
    if not world.sealed:
        classes = outcome.task.coarse_classes(own_targets, len(outcome.keys), world)
        notes += leak_notes(parts, *classes, candidates, features, config.subject, world)
    text = given.text
    if config.text and not text:
        if schema:
            text = Vocabulary.of(schema.values(config.text), config.tokens or DECLARED_TOKENS)
        else:
            text = _vocabulary(parts, config, world.public, notes)
    width = sum(feature.width for feature in features) + (text.length if text else 0)
    if world.public.max(np.array([sum(len(part.rows) for part in parts)]))[0] * width > MAX_VALUES:
        raise InputError(
            f"With {width:,} inputs a row, a rank would hold over {MAX_VALUES:,} values. "
            "Use more ranks, or list columns with many categories in data.ignore."
        )

    tested: list[Tested] = []
    unseen: set[str] = set()

    def encoded(part: Part) -> list[Client]:
        order, clients = np.lexsort((~part.training, part.clients)), []
        rows, training = part.rows[order], part.training[order]
        x, strangers = part.table.encoded(features, rows, text)
        y, drawn, sheet = targets(part[:3])[order], split_keys(part[:3]), part.table.sheet
        weights = np.zeros(0) if drawn is None else subjects.row_shares(part[:3], config)
        unseen.update(strangers)
        numbers, starts, sizes = np.unique(
            part.clients[order], return_index=True, return_counts=True
        )
        for number, start, end in zip(numbers, starts, starts + sizes, strict=True):
            cut = start + training[start:end].sum()
            trained, tests = order[start:cut], order[cut:end]
            own = () if drawn is None else (drawn[trained], drawn[tests], weights[trained])
            clients.append(Client(x[start:cut], y[start:cut], x[cut:end], y[cut:end], *own))
            tested.append((int(number), sheet.path.name, sheet.lines[rows[cut:end]]))
        return clients

    began = time.perf_counter()
    with world.agreement():
        clients = [client for part in parts for client in encoded(part)]
    read = Reader(
        lambda numbers: [client for share in rows_of(numbers) for client in encoded(split(share))],
        seconds + time.perf_counter() - began,
    )
    reader = {"features": [dataclasses.asdict(f) for f in features], "label_keys": outcome.keys}
    reader |= {} if outcome.percent is None else {"label_percent": outcome.percent}
    reader |= {"text": dataclasses.asdict(text)} if isinstance(text, Vocabulary) else {}
    if not world.sealed:
        marks = world.allgather(set().union(*(table.proven_marks for table, *_ in shares)))
        reader |= {"decimal": mark} if len(mark := "".join(set().union(*marks))) == 1 else {}
        notes = _with_reading_notes(notes, sheets, unseen, world)
    return LoadedClients(
        names,
        owners,
        clients,
        read,
        movable,
        outcome.labels or None,
        outcome.task,
        scaled=True,
        levels=(-1, 1) if schema else None,
        ends=ends,
        reader=reader,
        notes=notes,
        tested=list(tested),
    )


def _with_reading_notes(
    notes: list[str], sheets: list[Sheet], unseen: set[str], world: World
) -> list[str]:
    first = sorted(
        set().union(*world.allgather({note for sheet in sheets for note in sheet.notes}))
    )
    first[10:] = [f"{len(first) - 10} more such notes are not shown."] * (len(first) > 10)
    columns = sorted(set().union(*world.allgather(unseen)))
    last = f"In {listing(columns)}, test values that training did not see, or too seldom, count as "
    return [*first, *notes, *[f"{last}no category."] * bool(columns)]


def _vocabulary(
    parts: list[Part], config: DataConfig, world: World, notes: list[str]
) -> Vocabulary:
    texts = (text for part in parts for text in part.table.texts(part.rows[part.training]))
    found = learn_vocabulary(texts, config.tokens, world)
    if not found.words:
        raise InputError(
            f"No word occurs twice in the training rows of column '{config.text}', so nothing "
            "can be learnt from it. Name another column in data.text, or remove the key."
        )
    notes.append(
        f"Read as text: {config.text}, with {len(found.words):,} words and up to "
        f"{found.length:,} tokens a row (see data.tokens)."
    )
    return found


def client_words(sheet: Sheet, config: DataConfig) -> Words:
    """Only an empty cell is missing here: NA may well be a region."""
    key = sheet.require(config.client or "", "data.client")
    column = words(sheet.columns[key], config.model_copy(update={"missing": []}), missing=[""])
    if (nameless := column.numbered([""]) == 0).any():
        raise sheet.fault(key, nameless.argmax(), ". Name a client in every row.")
    return column


def _table(path: Path, config: DataConfig) -> Table:
    expected = config.roles + ([config.text] if config.text else [])
    ignored = set(map(column_key, config.ignore)) - set(map(column_key, expected))
    sheet = read_sheet(path, expected, lambda key: key not in ignored, config)
    if ends_in_totals(sheet, config):
        sheet = sheet.without_totals()
    sheet = labelled_rows(sheet, config, configured_task(config))
    if config.text:
        sheet.require(config.text, "data.text")
    return Table(sheet, config)


def ends_in_totals(sheet: Sheet, config: DataConfig) -> bool:
    """A row that names a client of other rows is an example, whatever word it begins with."""
    column = sheet.columns.get(column_key(config.client or ""))
    known = column and column[-1].as_py() and column.index(column[-1]).as_py() < len(column) - 1
    return sheet.totals is not None and not known


def _holds_clients(config: DataConfig) -> bool:
    """Whether it is a folder with a file for each client, and not the parts of one table."""
    if not ((path := config.path) and path.is_dir()):
        return False
    parts = parts_of(path)
    partitioned = any("=" in part.relative_to(path).parts[0] for part in parts)
    return not (partitioned or (parts and (config.client or path.suffix == ".parquet")))


def _from_file(config: DataConfig, world: World) -> Layout:
    assert config.path
    with world.agreement():
        table = _table(config.path, config)
        if config.client is None:
            raise InputError(
                f"Set data.client to the column of {config.path.name} that names each row's "
                f"client, one of: {listing(table.sheet.names.values(), 20)}."
            )
        column = client_words(table.sheet, config)
    # Under privacy no hash may be sent, and the numbers of rows are compared.
    copy = (
        sorted(column.tally().items()) if world.sealed else world.size > 1 and checksum(config.path)
    )
    if any(other != copy for other in world.public.allgather(copy)):
        raise InputError(f"The hosts have different copies of {config.path}. Copy one to all.")
    spellings = usual_spellings(column.tally())
    keys = sorted(spellings, key=natural_order)
    check_client_count(len(keys))
    clients = column.numbered(keys)
    owners = place(np.bincount(clients), world.size)
    names = [spellings[key][0] for key in keys]

    def shares(numbers: np.ndarray) -> list[Share]:
        rows = np.flatnonzero(np.isin(clients, numbers))
        return [(table, rows, clients[rows])]

    return Layout(names, owners, True, shares, spelling_notes(config.client, spellings))


def _from_folder(config: DataConfig, world: World) -> Layout:
    assert config.path
    if config.client:
        raise InputError(
            f"{config.path} is a folder, in which each file is a client. Remove data.client "
            "(and list that column in data.ignore), or name one file."
        )

    def scan(folder: Path) -> list[Entry]:
        return [Entry(stem, p, file_size(p)) for p in visible(folder) if (stem := table_stem(p))]

    def share(number: int) -> Share:
        table = _table(found.paths[number], config)
        rows = np.arange(len(table.sheet.lines))
        return table, rows, np.full(len(rows), number)

    found = share_out(config.path, scan, "CSV, Parquet or Excel files", world)
    return Layout(found.names, found.owners, found.movable, lambda n: list(map(share, n)), [])


def _feature_columns(sheets: list[Sheet], config: DataConfig, world: World) -> dict[str, str]:
    """The name of each column that may be a feature. Every file must have them all."""
    files = dict(
        sorted(
            item
            for own in world.allgather({s.path: s.names for s in sheets})
            for item in own.items()
        )
    )
    everything = {key: name for names in reversed(files.values()) for key, name in names.items()}
    header = Sheet(config.path or Path(), everything, {}, np.zeros(0))
    for setting in ("ignore", "numeric", "categorical"):
        for name in getattr(config, setting):
            header.require(name, f"data.{setting}")
    special = (*config.roles, config.text, *config.ignore)
    columns = {
        k: n for k, n in everything.items() if k not in {column_key(s or "") for s in special}
    }
    for path, names in files.items():
        if lacking := [name for key, name in columns.items() if key not in names]:
            raise InputError(
                f"{path} lacks the column {listing(lacking)}, which other files have. "
                "Add it, or list it in data.ignore."
            )
    return columns


def _test_rows(
    share: Share, y: np.ndarray, names: list[str], config: DataConfig, seed: int, blind: bool
) -> np.ndarray:
    table, rows, clients = share
    if config.test_column:
        key = table.sheet.require(config.test_column, "data.test_column")
        column = words(table.sheet.columns[key], config.model_copy(update={"match_case": False}))
        places = column.numbered([*TRAIN_WORDS, *TEST_WORDS])[rows]
        if (places < 0).any():
            raise table.sheet.fault(key, rows[places.argmin()], ". Write train or test.")
        test = places >= len(TRAIN_WORDS)
        if untrained := sorted(set(np.unique(clients)) - set(np.unique(clients[~test]))):
            raise InputError(
                f"{table.sheet.path}: every row of client '{names[untrained[0]]}' is marked as "
                "test. Mark some as train; or leave it out, and add it later with 'aclmpi join'."
            )
        return test
    test, order = np.zeros(len(rows), bool), np.argsort(clients, kind="stable")
    numbers, starts = np.unique(clients[order], return_index=True)
    for number, own in zip(numbers, np.split(order, starts[1:]), strict=False):
        rng = stream(seed, "test split", zlib.crc32(value_key(names[number]).encode()))
        test[own] = held_out(y[own], config.test_share, rng, blind)
    return test
