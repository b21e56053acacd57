"""Deciding what each column is, from statistics that are summed over the ranks.

Types and identifiers are judged on all rows; scales and vocabularies on training rows alone.
The values of a column that is left out never leave their rank.
"""

import re
import zlib
from collections import Counter
from typing import NamedTuple

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.features.vocabulary import frequent
from aclmpi.data.names import column_key
from aclmpi.data.table.cells import DATE, answers_merged, matching, usual_spellings
from aclmpi.data.table.features import Feature, Table
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing

MAX_CATEGORIES = 100
FEW_VALUES = 10
MIN_ROWS_TO_JUDGE = 20
BUCKETS = 2**16
NAMED_LIKE_ID = re.compile(
    r"(?i:(^|[ _.-])(id|uuid|mrn|index)$|^id[ _]|^unnamed|^__index)|[a-z]I[dD]$"
)


class Part(NamedTuple):
    """This rank's rows of a table, each with its client and whether it is for training."""

    table: Table
    rows: np.ndarray
    clients: np.ndarray
    training: np.ndarray


def choose_features(
    parts: list[Part], names: dict[str, str], config: DataConfig, world: World
) -> tuple[list[Feature], list[str]]:
    """Collective. Features go in order of name, so the order of the columns does not matter."""
    forced = {column_key(name): "category" for name in config.categorical}
    forced |= {column_key(name): "number" for name in config.numeric}
    features = []
    notes: list[str] = []
    left_out: dict[str, list[str]] = {}
    for key, name in sorted(names.items()):
        kind = forced.get(key) or _kind(parts, key, name, world, notes)
        if kind == "number":
            features.append(_number(parts, key, name, world))
        elif kind == "category":
            features.append(_category(parts, key, name, config.min_count, world, notes))
        else:
            left_out.setdefault(kind, []).append(name)
    notes += [f"Left out as {kind}: {listing(found, 10)}." for kind, found in left_out.items()]
    if "identifiers or free text" in left_out and not config.text:
        notes.append("To learn from a column of free text, name it in data.text.")
    if not (config.text or any(feature.width for feature in features)):
        raise InputError(
            " ".join(["The table has no column to learn from.", *notes])
            + " List the useful ones in data.numeric or data.categorical."
        )
    for kind, categorical in (("numbers", False), ("categories", True)):
        if used := [f.name for f in features if (f.categories is not None) == categorical]:
            notes.append(f"Read as {kind}: {listing(used, 12)}.")
    return features, notes


def _kind(parts: list[Part], key: str, name: str, world: World, notes: list[str]) -> str:
    counts = np.zeros(4, np.int64)
    for table, rows, *_ in parts:
        column = table.digits(key)
        other = column.other[rows]
        dates = matching(table.sheet.columns[key], DATE)[rows] & other if other.any() else other
        fractions = matching(column.cells, r"[.,]\d*[1-9]")[rows] & ~other
        counts += [(~column.missing[rows]).sum(), other.sum(), dates.sum(), fractions.sum()]
    present, other, dates, fractions = world.sum(counts)
    if present == 0:
        return "empty"
    if dates > present / 2:
        return "dates or times"
    if other == 0 and fractions:
        return "number"
    distinct = _distinct(parts, key, world)
    if present >= MIN_ROWS_TO_JUDGE:
        if NAMED_LIKE_ID.search(name) and distinct > min(present / 2, MAX_CATEGORIES):
            return "identifiers"
        if other > present / 2 and distinct > min(present / 2, 2 * BUCKETS):
            return "identifiers or free text"
        if other == 0 and _is_serial(parts, key, present, world):
            return "identifiers"
    measured = other <= present / 2 or fractions > present / 10
    if other == 0 or (measured and distinct > FEW_VALUES):
        return "number"  # reading it names the cell that is none
    if other <= present / 2:
        notes.append(f"Column '{name}' has both numbers and words, and is read as categories.")
    return "category"


def _distinct(parts: list[Part], key: str, world: World) -> float:
    """An estimate, from which buckets the values' hashes fill."""
    filled = np.zeros(BUCKETS, np.uint8)
    for table, rows, *_ in parts:
        if not table.digits(key).other.any():
            cells = table.digits(key).cells.take(rows[~table.digits(key).missing[rows]])
        else:
            cells = table.sheet.columns[key].take(rows)
        seen = (text.casefold().encode() for text in cells.unique().to_pylist())
        filled[[zlib.crc32(text) * 2654435761 >> 16 & BUCKETS - 1 for text in seen]] = 1
    empty = BUCKETS - int(world.max(filled).sum())
    return round(BUCKETS * np.log(BUCKETS / max(empty, 0.5)))


def _is_serial(parts: list[Part], key: str, present: int, world: World) -> bool:
    """Whole numbers that no client repeats, and that run without gaps, in all or in each client."""
    repeats_and_gaps, ends = np.zeros(2), np.full(2, -np.inf)
    with world.agreement():
        columns = [part.table.numbers(key)[part.rows] for part in parts]
    for part, values in zip(parts, columns, strict=True):
        known = ~np.isnan(values)
        order = np.lexsort((values[known], part.clients[known]))
        steps = np.diff(values[known][order])[np.diff(part.clients[known][order]) == 0]
        repeats_and_gaps += [(steps == 0).sum(), (steps > 1).sum()]
        ends = np.fmax(ends, [np.fmax.reduce(v, initial=-np.inf) for v in (values, -values)])
    repeats, gaps = world.sum(repeats_and_gaps)
    span = world.max(ends).sum() + 1
    return bool(
        repeats == 0
        and span >= MIN_ROWS_TO_JUDGE
        and (gaps == 0 or present <= span <= 1.5 * present)
    )


def _number(parts: list[Part], key: str, name: str, world: World) -> Feature:
    percent = percent_level([(p.table, p.rows[p.training]) for p in parts], key, world)
    columns = [part.table.measures(key, percent)[part.rows[part.training]] for part in parts]
    values = np.concatenate([np.zeros(0), *columns])
    known = values[~np.isnan(values)]
    count, missing, total = world.sum(np.array([len(known), len(values) - len(known), known.sum()]))
    mean = total / max(count, 1)
    std = np.sqrt(world.sum(np.array([np.square(known - mean).sum()]))[0] / max(count, 1))
    std = std if std > 1e-12 * abs(mean) else 1.0
    # Rounded, so that the order of the sums over the ranks cannot show.
    digits = 6 - int(np.floor(np.log10(std)))
    mean, std = round(float(mean), digits), round(float(std), digits)
    return Feature(key, name, mean, std, bool(missing), percent=percent)


def percent_level(tables: list[tuple[Table, np.ndarray]], key: str, world: World) -> float | None:
    """Collective: about the mean of the cells with a percent sign, at these rows."""
    with world.agreement():
        signed = [table.numbers(key)[rows][table.percents(key)[rows]] for table, rows in tables]
    count, total = world.sum(np.array([sum(map(len, signed)), sum(map(np.sum, signed))], float))
    return float(f"{total / count:.3g}") if count else None


def _category(
    parts: list[Part], key: str, name: str, least: int, world: World, notes: list[str]
) -> Feature:
    own: Counter[tuple[str, str]] = Counter()
    for part in parts:
        own.update(part.table.words(key).tally(part.rows[part.training]))
    tally = answers_merged(frequent(own, lambda entry: entry[0], least, world), name, notes)
    notes += spelling_notes(name, usual_spellings(tally))
    counts: Counter[str] = Counter()
    for (category, _), count in sorted(tally.items()):
        counts[category] += count
    if len(counts) > MAX_CATEGORIES:
        notes.append(
            f"Column '{name}' has {len(counts):,} categories; "
            f"the {MAX_CATEGORIES} most frequent are told apart."
        )
    return Feature(key, name, categories=sorted(c for c, _ in counts.most_common(MAX_CATEGORIES)))


def spelling_notes(name: str, spellings: dict[str, list[str]]) -> list[str]:
    """Which spellings were taken as one, and which were kept apart though they look like typos."""
    notes = []
    if merged := [" = ".join(found) for key, found in spellings.items() if key and len(found) > 1]:
        notes.append(
            f"In '{name}', letter case is ignored: {listing(merged, 3)} (see data.match_case)."
        )
    alike: dict[str, list[str]] = {}
    for key, found in sorted(spellings.items()):
        alike.setdefault(re.sub(r"[ _]|(?<=\w)-(?=\w)|[.,;:]+$", "", key), []).append(
            repr(found[0])
        )
    if doubts := [" and ".join(found) for key, found in alike.items() if key and len(found) > 1]:
        notes.append(f"In '{name}', these look alike but count as different: {listing(doubts, 3)}.")
    return notes
