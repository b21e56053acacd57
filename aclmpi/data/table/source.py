"""Loading a table as clients, each with training and test examples. `load` has all the steps."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.checking.tables import TableInspector
from aclmpi.data.clients import LoadedClients, Reader, SourceOverrides, TextEncoder
from aclmpi.data.features.columns import Feature
from aclmpi.data.features.vocabulary import Vocabulary, learn_client_vocabulary
from aclmpi.data.names import column_key
from aclmpi.data.table.assembly import ClientAssembler
from aclmpi.data.table.client_rows import ClientRows, SplitRows
from aclmpi.data.table.declared import INPUT_RANGE, read_declaration, with_declared_task
from aclmpi.data.table.guarded import GuardedProfiler, infer_guarded_outcome
from aclmpi.data.table.headers import collect_headers, find_feature_columns
from aclmpi.data.table.inference import infer_outcome
from aclmpi.data.table.layouts import find_layout
from aclmpi.data.table.leaks import leak_notes
from aclmpi.data.table.notes import LoadingNotes, collect_union
from aclmpi.data.table.outcomes import TableOutcome
from aclmpi.data.table.profiling import ColumnProfiler, PooledProfiler, choose_features
from aclmpi.data.table.protection import Protection
from aclmpi.data.table.spellings import note_merged_codes
from aclmpi.data.table.splitting import RowSplitter, prepare_splitter, split_own_rows
from aclmpi.data.table.subjects import with_held_out_subjects
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError

DECIMAL_MARKS = Label("the decimal marks that a file's cells prove", Content.STATISTIC)

MAX_VALUES_PER_RANK = 2**30
# How many tokens of a text are read, where the data may not decide and `data.tokens` does not.
DECLARED_TOKENS = 64


def load(config: DataConfig, seed: int, world: World, given: SourceOverrides) -> LoadedClients:
    """Return this rank's clients of the table at `data.path`. Every rank must call it."""
    protection = Protection.of_run(given)
    notes = LoadingNotes(protection)
    if given.schema:
        config = with_declared_task(config, given.schema)

    # Read this rank's rows.
    layout = find_layout(config, world, given)
    began = time.perf_counter()
    with world.agreement():
        own_rows = layout.rows.read(np.flatnonzero(layout.owners == world.rank))
    read_seconds = time.perf_counter() - began
    headers = collect_headers([held.sheet for held in own_rows], world)
    columns = find_feature_columns(headers, config)
    # What all ranks have opened, only one of them need tell of.
    tells_of_files = world.is_root or not (protection.guards_rows and layout.is_one_file)
    if tells_of_files:
        notes.add_about_rows(layout.notes)

    # Settle what is predicted, which the split needs.
    declaration = None
    if given.schema:
        needs_words = bool(config.text) and given.text is None
        declaration = read_declaration(given.schema, columns, config, needs_words=needs_words)
        outcome = declaration.outcome
    else:
        outcome = _infer_outcome(own_rows, config, world, notes)

    fold = given.fold
    if fold and config.subject:
        fold = with_held_out_subjects(fold, own_rows, world, seed=seed, one_file=layout.is_one_file)
    splitter = RowSplitter(
        config=config,
        seed=seed,
        outcome=outcome,
        client_names=layout.names,
        protection=protection,
        fold=fold,
    )
    splitter = prepare_splitter(splitter, own_rows, world)
    split_rows = split_own_rows(splitter, own_rows, world)

    # Settle what it is predicted from, which only the training rows may decide.
    if declaration:
        features = declaration.features
    else:
        features = _infer_features(split_rows, columns, config, world, notes)
    _note_merged_codes(own_rows, config, outcome=outcome, features=features)
    if not protection.is_private:
        warnings = leak_notes(
            split_rows,
            world,
            outcome=outcome,
            columns=columns,
            features=features,
            has_subjects=bool(config.subject),
            pooled=not protection.guards_rows,
        )
        notes.add_about_rows(warnings)
    text, text_notes = _choose_text_encoder(split_rows, config, world, given)
    notes.stored += text_notes

    # Make the examples.
    assembler = ClientAssembler(
        config=config, rows=layout.rows, splitter=splitter, features=features, text=text
    )
    began = time.perf_counter()
    with world.agreement():
        _check_inputs_fit(split_rows, features=features, text=text)
        assembled = assembler.assemble(split_rows)
    read_seconds += time.perf_counter() - began

    decimal_mark = None if protection.is_private else _find_decimal_mark(own_rows, world)
    notes.add_from_sheets([held.sheet for held in own_rows] if tells_of_files else [], world)
    notes.add_unseen_categories(assembled.columns_with_unseen, world)
    inspector = TableInspector(
        own_rows=split_rows,
        config=config,
        outcome=outcome,
        features=features,
        columns=columns,
        guards_rows=protection.guards_rows,
    )
    return LoadedClients(
        names=layout.names,
        owners=layout.owners,
        clients=assembled.clients,
        read=Reader(assembler.read, seconds=read_seconds),
        movable=layout.movable,
        labels=outcome.class_labels or None,
        task=outcome.task,
        scaled=True,
        levels=INPUT_RANGE if declaration else None,
        ends=outcome.declared_range,
        follows_fold=True,
        reader=_reading_rules(outcome, features, text=text, decimal_mark=decimal_mark),
        read_rows=None if protection.is_private else inspector.read_rows,
        notes=notes.stored,
        local_notes=notes.local,
        split_fingerprint=splitter.secret.fingerprint if splitter.secret else None,
        tested=[] if protection.guards_rows else assembled.tested,
    )


def _infer_outcome(
    own_rows: Sequence[ClientRows], config: DataConfig, world: World, notes: LoadingNotes
) -> TableOutcome:
    """Return what the label holds, and add notes on it. Every rank must call it."""
    if notes.protection.guards_rows:
        outcome, found = infer_guarded_outcome(own_rows, config, world, notes.protection)
    else:
        outcome, found = infer_outcome(own_rows, config, world)
    notes.stored += found
    return outcome


def _infer_features(
    own_rows: Sequence[SplitRows],
    columns: dict[str, str],
    config: DataConfig,
    world: World,
    notes: LoadingNotes,
) -> list[Feature]:
    """Return the features that the data suggests, and add notes. Every rank must call it."""
    profiler: ColumnProfiler = PooledProfiler(own_rows, world, config)
    if notes.protection.guards_rows:
        profiler = GuardedProfiler(own_rows, world, notes.protection, config)
    features, found = choose_features(profiler, columns, config)
    notes.stored += found
    return features


def _note_merged_codes(
    own_rows: Sequence[ClientRows],
    config: DataConfig,
    *,
    outcome: TableOutcome,
    features: list[Feature],
) -> None:
    """Add to each file's notes the clients, classes and categories that differ only in zeros."""
    keys = [feature.key for feature in features if feature.categories is not None]
    if config.client:
        keys.append(column_key(config.client))
    if outcome.class_keys:
        keys.append(column_key(config.label or ""))
    for held in own_rows:
        for key in keys:
            note_merged_codes(held.table.whole, key)


def _choose_text_encoder(
    own_rows: Sequence[SplitRows], config: DataConfig, world: World, given: SourceOverrides
) -> tuple[TextEncoder | None, list[str]]:
    """Return what turns `data.text` into inputs, and notes for the user. Every rank must call it.

    That is the given encoder, or the schema's words, or else the words of the training rows.
    """
    if given.text or not config.text:
        return given.text, []
    if given.schema:
        words = given.schema.values(config.text)
        return Vocabulary.from_words(words, config.tokens or DECLARED_TOKENS), []

    clients = [(held, rows) for held in own_rows for rows in held.training_only().rows_by_client()]
    vocabulary = learn_client_vocabulary(
        (held.table.texts(rows) for held, rows in clients),
        config.tokens,
        world,
        authors_by_client=[held.subjects_of(rows) for held, rows in clients],
    )
    if not vocabulary.words:
        raise InputError(
            f"No word occurs twice in the training rows of column '{config.text}', so nothing "
            "can be learnt from it. Name another column in data.text, or remove the key."
        )
    note = (
        f"Read as text: {config.text}, with {len(vocabulary.words):,} words and up to "
        f"{vocabulary.length:,} tokens a row (see data.tokens)."
    )
    return vocabulary, [note]


def _check_inputs_fit(
    own_rows: Sequence[ClientRows], *, features: list[Feature], text: TextEncoder | None
) -> None:
    """Raise an InputError if this rank would hold too many inputs."""
    width = sum(feature.width for feature in features)
    if text:
        width += text.length
    if sum(len(held.rows) for held in own_rows) * width > MAX_VALUES_PER_RANK:
        raise InputError(
            f"With {width:,} inputs a row, a rank would hold over {MAX_VALUES_PER_RANK:,} values. "
            "Use more ranks, or list columns with many categories in data.ignore."
        )


def _find_decimal_mark(own_rows: Sequence[ClientRows], world: World) -> str | None:
    """Return the decimal mark that the files prove, if just one. Every rank must call it."""
    own_marks = {mark for held in own_rows for mark in held.table.proven_marks}
    marks = collect_union(DECIMAL_MARKS, own_marks, world)
    return marks[0] if len(marks) == 1 else None


def _reading_rules(
    outcome: TableOutcome,
    features: list[Feature],
    *,
    text: TextEncoder | None,
    decimal_mark: str | None,
) -> dict[str, Any]:
    """Return what a run stores as `encoding.reader`, from which new_rows.py reads a table alike."""
    rules: dict[str, Any] = {
        "features": [feature.stored() for feature in features],
        "label_keys": outcome.class_keys,
    }
    if outcome.percent is not None:
        rules["label_percent"] = outcome.percent
    if isinstance(text, Vocabulary):
        rules["text"] = asdict(text)
    if decimal_mark:
        rules["decimal"] = decimal_mark
    return rules
