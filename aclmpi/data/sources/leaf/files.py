"""LEAF's JSON files, and Sentiment140's own CSV files, as examples by user."""

import contextlib
import csv
import io
import itertools
import json
from collections import Counter
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aclmpi.data.sources.formats import damaged, opened
from aclmpi.errors import InputError
from aclmpi.memory import check_room, free_bytes
from aclmpi.text import UNICODE, decode

CLASSES = {"femnist": 62, "sent140": 2}
SIDE = 28
HEAD_BYTES = 2**20
PARSED_SIZE = 4  # the memory that a file takes while it is read, over its size
# The fields of a line are polarity, id, date, query, user and text. LEAF drops the first.
CSV_FIELDS, USER, TEXT = 6, 4, 5
POLARITIES = {"0": 0, "2": None, "4": 1}


class Rows(NamedTuple):
    """A user's images (n, 28, 28, 1) or texts (n,), and their labels where the file has any."""

    x: np.ndarray
    y: np.ndarray | None


def kind_of(path: Path, source: str) -> str | None:
    """'.json' or '.csv', whether compressed or not; None for a file that `source` cannot read."""
    plain = path.with_suffix("") if path.suffix.lower() in (".gz", ".xz") else path
    kind = plain.suffix.lower()
    return kind if kind == ".json" or (kind, source) == (".csv", "sent140") else None


def count_examples(path: Path, source: str) -> dict[str, int]:
    """By user. LEAF lists these before the examples, which then need not be parsed."""
    if kind_of(path, source) == ".csv":
        return Counter(user for user, _, _ in _tweets(path))
    with opened(path) as file:
        head = file.read(HEAD_BYTES).partition(b'"user_data"')[0]
    with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
        listed = json.loads(head + b'"user_data": 0}')
        return {str(u): int(n) for u, n in zip(listed["users"], listed["num_samples"], strict=True)}
    return {user: len(rows.x) for user, rows in read_users(path, source).items()}


def read_users(path: Path, source: str, wanted: Container[str] | None = None) -> dict[str, Rows]:
    if kind_of(path, source) == ".csv":
        users: dict[str, Any] = {}
        for user, text, label in _tweets(path):
            if wanted is None or user in wanted:
                own = users.setdefault(user, {"x": [], "y": []})
                own["x"].append(text)
                own["y"].append(label)
    else:
        users = _user_data(path, source)
    return {
        user: _rows(own, source, f"{path}: user '{user}'")
        for user, own in users.items()
        if wanted is None or user in wanted
    }


def _bytes(path: Path) -> bytes:
    most = free_bytes() // PARSED_SIZE
    with opened(path) as file:
        size = sum(map(len, itertools.islice(iter(partial(file.read, 2**20), b""), most >> 20 | 1)))
        check_room(PARSED_SIZE * (size + 2**21), f"Reading {path}", "Split it into smaller files")
        file.seek(0)
        return file.read()


def _user_data(path: Path, source: str) -> dict[str, Any]:
    def packed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Called for each object as it is parsed. As Python floats, all pixels would not fit."""
        if len(entry := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{path} has the key '{key}' twice. Keep one.")
        if source == "femnist" and isinstance(entry.get("x"), list):
            with (
                contextlib.suppress(ValueError, TypeError, OverflowError),
                np.errstate(over="ignore"),
            ):
                entry["x"] = np.array(entry["x"], np.float32)
        return entry

    try:
        stored = json.loads(decode(_bytes(path), path).text, object_pairs_hook=packed)
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    if not (isinstance(stored, dict) and isinstance(stored.get("user_data"), dict)):
        raise InputError(f"{path} has no 'user_data'. Give a JSON file in LEAF's format.")
    return stored["user_data"]


def _rows(own: Any, source: str, where: str) -> Rows:
    if not (isinstance(own, dict) and isinstance(own.get("x"), list | np.ndarray)):
        raise InputError(f"{where} has no list 'x'. Give a JSON file in LEAF's format.")
    x = (_images if source == "femnist" else _texts)(own["x"], where)
    if (y := own.get("y")) is None:
        return Rows(x, None)
    if not isinstance(y, list) or len(y) != len(x):
        raise InputError(f"{where} has {len(x)} examples. Give 'y' one label for each.")
    valid = {text: c for c in range(CLASSES[source]) for text in (f"{c}", f"{c}.0")}
    if wrong := [label for label in map(str, y) if label not in valid]:
        raise InputError(
            f"{where} has the label {wrong[0][:20]}, and those of {source} run from 0 to "
            f"{CLASSES[source] - 1}. Correct it, or check data.source."
        )
    return Rows(x, np.array([valid[str(label)] for label in y], np.int64))


def _images(x: Any, where: str) -> np.ndarray:
    if not isinstance(x, np.ndarray) or (len(x) and x[0].size != SIDE**2):
        raise InputError(
            f"{where} has an 'x' that is not {SIDE**2} numbers an image. "
            "Correct it, or check data.source."
        )
    if not ((x >= 0) & (x <= 1)).all():
        raise InputError(f"{where} has a pixel that is not from 0 to 1. Scale them as LEAF does.")
    return x.reshape(-1, SIDE, SIDE, 1)


def _texts(x: list[Any], where: str) -> np.ndarray:
    texts = [row[TEXT - 1] if isinstance(row, list) and len(row) >= TEXT else row for row in x]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(
            f"{where} has an 'x' that is neither a text nor [id, date, query, user, text]. "
            "Correct it, or check data.source."
        )
    return np.array(texts, object)


def _tweets(path: Path) -> Iterator[tuple[str, str, int]]:
    """The user, text and label of each line, but for a header and the neutral tweets."""
    # The original mixes encodings, and is commonly read as Latin-1.
    text = decode(_bytes(path), path, (*UNICODE, "cp1252", "latin_1")).text
    separator = max(",;\t", key=text[:10_000].count)
    lines = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for number, row in enumerate(row for row in lines if any(map(str.strip, row))):
            polarity = row[0].strip().removesuffix(".0")
            complete = len(row) >= CSV_FIELDS and not any(row[CSV_FIELDS:])
            if number == 0 and complete and all(name.strip()[:1].isalpha() for name in row[:2]):
                continue
            if not (complete and polarity in POLARITIES and row[USER].strip()):
                raise InputError(
                    f"{path}, line {lines.line_num}: expected polarity (0, 2 or 4), id, date, "
                    "query, user and text. Mend the line; other columns need source: table."
                )
            if (label := POLARITIES[polarity]) is not None:
                yield row[USER].strip(), row[TEXT], label
    except csv.Error as error:
        raise InputError(
            f"{path}, line {lines.line_num}: {error}. Mend the quotes there."
        ) from None
