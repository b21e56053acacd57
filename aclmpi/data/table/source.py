"""Loading a table as clients, each with training and test examples. `load` has all the steps."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import LoadedClients, Reader, SourceOverrides, TextEncoder
from aclmpi.data.features.vocabulary import Vocabulary, learn_vocabulary
from aclmpi.data.table.assembly import ClientAssembler
from aclmpi.data.table.client_rows import ClientRows, SplitRows
from aclmpi.data.table.declared import INPUT_RANGE, read_declaration, with_declared_task
from aclmpi.data.table.features import Feature
from aclmpi.data.table.headers import collect_headers, find_feature_columns
from aclmpi.data.table.inference import infer_outcome
from aclmpi.data.table.layouts import find_layout
from aclmpi.data.table.leaks import leak_notes
from aclmpi.data.table.outcomes import TableOutcome
from aclmpi.data.table.profiling import choose_features
from aclmpi.data.table.splitting import RowSplitter
from aclmpi.data.table.subjects import check_subjects_on_one_side, reserve_for_training
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing

ROW_COUNT = Label("the number of rows that a rank holds", Content.SIZES)
DECIMAL_MARKS = Label("the decimal marks that a file's cells prove", Content.STATISTIC)
FILE_NOTES = Label("notes on reading a file, with the lines that were skipped", Content.PER_ROW)
COLUMNS_WITH_UNSEEN = Label("the columns with a rare or unseen category", Content.STATISTIC)

MAX_VALUES_PER_RANK = 2**30
# How many tokens of a text are read, where the data may not decide and `data.tokens` does not.
DECLARED_TOKENS = 64
MAX_FILE_NOTES = 10


def load(config: DataConfig, seed: int, world: World, given: SourceOverrides) -> LoadedClients:
    """Return this rank's clients of the table at `data.path`. Every rank must call it."""
    if given.schema:
        config = with_declared_task(config, given.schema)

    # Read this rank's rows.
    layout = find_layout(config, world)
    notes = list(layout.notes)
    began = time.perf_counter()
    with world.agreement():
        own_rows = layout.rows.read(np.flatnonzero(layout.owners == world.rank))
    read_seconds = time.perf_counter() - began
    headers = collect_headers([held.sheet for held in own_rows], world)
    columns = find_feature_columns(headers, config)

    # Settle what is predicted, which the split needs.
    declaration = None
    if given.schema:
        needs_words = bool(config.text) and given.text is None
        declaration = read_declaration(given.schema, columns, config, needs_words=needs_words)
        outcome = declaration.outcome
    else:
        outcome, outcome_notes = infer_outcome(own_rows, config, world)
        notes += outcome_notes

    splitter = RowSplitter(
        config=config,
        seed=seed,
        outcome=outcome,
        client_names=layout.names,
        reserved_subjects=reserve_for_training(own_rows, config, seed, world),
        private=given.private,
    )
    split_rows = _split_own_rows(own_rows, splitter, world)

    # Settle what it is predicted from, which only the training rows may decide.
    if declaration:
        features = declaration.features
    else:
        features, feature_notes = choose_features(split_rows, columns, config, world)
        notes += feature_notes
    notes += leak_notes(
        split_rows,
        world,
        outcome=outcome,
        columns=columns,
        features=features,
        has_subjects=bool(config.subject),
    )
    text, text_notes = _choose_text_encoder(split_rows, config, world, given)
    notes += text_notes
    _check_inputs_fit(split_rows, world, features=features, text=text)

    # Make the examples.
    assembler = ClientAssembler(
        config=config, rows=layout.rows, splitter=splitter, features=features, text=text
    )
    began = time.perf_counter()
    with world.agreement():
        assembled = assembler.assemble(split_rows)
    read_seconds += time.perf_counter() - began

    decimal_mark = _find_decimal_mark(own_rows, world)
    file_notes = _collect_file_notes(own_rows, world)
    unseen_notes = _collect_unseen_notes(assembled.columns_with_unseen, world)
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
        reader=_reading_rules(outcome, features, text=text, decimal_mark=decimal_mark),
        notes=file_notes + notes + unseen_notes,
        tested=assembled.tested,
    )


def _split_own_rows(
    own_rows: Sequence[ClientRows], splitter: RowSplitter, world: World
) -> list[SplitRows]:
    """Split this rank's rows, and check a split that the user made. Every rank must call it."""
    with world.agreement():
        split_rows = [splitter.split(held) for held in own_rows]
    if splitter.config.subject and splitter.config.test_column:
        check_subjects_on_one_side(split_rows, splitter.config, world)
    return split_rows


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

    texts = (text for held in own_rows for text in held.table.texts(held.training_rows))
    vocabulary = learn_vocabulary(texts, config.tokens, world)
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
    own_rows: Sequence[ClientRows],
    world: World,
    *,
    features: list[Feature],
    text: TextEncoder | None,
) -> None:
    """Raise an InputError if any rank would hold too many inputs. Every rank must call it."""
    width = sum(feature.width for feature in features)
    if text:
        width += text.length
    own_row_count = sum(len(held.rows) for held in own_rows)
    (most_rows,) = world.aggregator.max(ROW_COUNT, np.array([own_row_count]))
    if most_rows * width > MAX_VALUES_PER_RANK:
        raise InputError(
            f"With {width:,} inputs a row, a rank would hold over {MAX_VALUES_PER_RANK:,} values. "
            "Use more ranks, or list columns with many categories in data.ignore."
        )


def _find_decimal_mark(own_rows: Sequence[ClientRows], world: World) -> str | None:
    """Return the decimal mark that the files prove, if just one, and if it may be sent.

    Every rank must call it.
    """
    if not world.aggregator.permits(DECIMAL_MARKS):
        return None
    own_marks = {mark for held in own_rows for mark in held.table.proven_marks}
    marks = _collect_union(DECIMAL_MARKS, own_marks, world)
    return marks[0] if len(marks) == 1 else None


def _collect_file_notes(own_rows: Sequence[ClientRows], world: World) -> list[str]:
    """Return the first few notes on reading any file, if they may be sent.

    Every rank must call it.
    """
    if not world.aggregator.permits(FILE_NOTES):
        return []
    own_notes = {note for held in own_rows for note in held.sheet.notes}
    notes = _collect_union(FILE_NOTES, own_notes, world)
    shown = notes[:MAX_FILE_NOTES]
    if len(notes) > MAX_FILE_NOTES:
        shown.append(f"{len(notes) - MAX_FILE_NOTES} more such notes are not shown.")
    return shown


def _collect_unseen_notes(own_columns: set[str], world: World) -> list[str]:
    """Return a note on the columns with unlisted categories, if it may be sent.

    Every rank must call it.
    """
    if not world.aggregator.permits(COLUMNS_WITH_UNSEEN):
        return []
    columns = _collect_union(COLUMNS_WITH_UNSEEN, own_columns, world)
    if not columns:
        return []
    return [
        f"In {listing(columns)}, test values that training did not see, or too seldom, count as "
        "no category."
    ]


def _collect_union(label: Label, own: set[str], world: World) -> list[str]:
    """Return, in sorted order, the texts that any rank has. Every rank must call it."""
    by_rank = world.aggregator.collect(label, own)
    return sorted(set().union(*by_rank))


def _reading_rules(
    outcome: TableOutcome,
    features: list[Feature],
    *,
    text: TextEncoder | None,
    decimal_mark: str | None,
) -> dict[str, Any]:
    """Return what a run stores as `encoding.reader`, from which new_rows.py reads a table alike."""
    rules: dict[str, Any] = {
        "features": [asdict(feature) for feature in features],
        "label_keys": outcome.class_keys,
    }
    if outcome.percent is not None:
        rules["label_percent"] = outcome.percent
    if isinstance(text, Vocabulary):
        rules["text"] = asdict(text)
    if decimal_mark:
        rules["decimal"] = decimal_mark
    return rules
