"""Reading one file of FEMNIST or Sent140 as examples by user.

LEAF's JSON files are {"users": [...], "num_samples": [...], "user_data": {user: {"x", "y"}}}.
Sent140 may also come as Sentiment140's own CSV files.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from aclmpi.data.sources.leaf.tweets import parse_tweets
from aclmpi.data.sources.reading import (
    DECOMPRESSORS,
    damaged_file_error,
    decode_without_guessing,
    open_decompressed,
)
from aclmpi.errors import InputError
from aclmpi.memory import check_room, free_bytes
from aclmpi.text import decode

CLASSES = {"femnist": 62, "sent140": 2}
IMAGE_SIDE = 28
# In LEAF's files a tweet is [id, date, query, user, text].
TEXT_INDEX = 4
# The list of users and their sizes is looked for in so many bytes at the start of a file.
HEAD_BYTES = 2**20
CHUNK_BYTES = 2**20
# The memory that a file takes while it is parsed, as a multiple of its size.
PARSING_FACTOR = 4
MAX_QUOTED_LENGTH = 20


@dataclass(frozen=True)
class UserExamples:
    """One user's examples in one file."""

    x: np.ndarray  # float32 images (n, 28, 28, 1), or texts (n,)
    y: np.ndarray | None  # int64 labels, if the file has any


def file_format(path: Path, source: str) -> str | None:
    """Return '.json' or '.csv', compressed or not; or None if `source` cannot read the file."""
    if path.suffix.lower() in DECOMPRESSORS:
        path = path.with_suffix("")
    suffix = path.suffix.lower()
    return suffix if suffix in readable_formats(source) else None


def readable_formats(source: str) -> tuple[str, ...]:
    """Return the endings of the files that `source` reads."""
    return (".json", ".csv") if source == "sent140" else (".json",)


def count_examples(path: Path, source: str, *, private: bool) -> dict[str, int]:
    """Return the number of examples of each user in a file."""
    if file_format(path, source) == ".csv":
        return Counter(
            tweet.user for tweet in parse_tweets(_read_bytes(path), path, private=private)
        )
    listed = _read_listed_sizes(path)
    if listed is not None:
        return listed
    return {
        user: len(examples.x)
        for user, examples in read_users(path, source, private=private).items()
    }


def read_users(
    path: Path, source: str, wanted: Container[str] | None = None, *, private: bool = False
) -> dict[str, UserExamples]:
    """Return the checked examples of the `wanted` users in a file, or of all its users.

    In a `private` run, no example has a say in how the others are decoded.
    """
    if file_format(path, source) == ".csv":
        user_data = _read_csv_user_data(path, wanted, private=private)
    else:
        user_data = _read_json_user_data(path, source, private=private)

    users = {}
    for user, entry in user_data.items():
        if wanted is None or user in wanted:
            users[user] = _parse_examples(entry, source, where=f"{path}: user '{user}'")
    return users


def _read_listed_sizes(path: Path) -> dict[str, int] | None:
    """Return the sizes that LEAF lists before the examples, which then need not be parsed.

    None means that the file has no such list, or a useless one.
    """
    with open_decompressed(path) as file:
        head, _, _ = file.read(HEAD_BYTES).partition(b'"user_data"')
    try:
        listed = json.loads(head + b'"user_data": 0}')
        pairs = zip(listed["users"], listed["num_samples"], strict=True)
        return {str(user): int(size) for user, size in pairs}
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None


def _read_bytes(path: Path) -> bytes:
    """Return a file's decompressed content, once it is known that parsing it fits in memory."""
    most_bytes = free_bytes() // PARSING_FACTOR
    with open_decompressed(path) as file:
        # A compressed file's size is known only by reading it, which stops once it is too large.
        size = 0
        while chunk := file.read(CHUNK_BYTES):
            size += len(chunk)
            if size + CHUNK_BYTES > most_bytes:
                break
        needed = PARSING_FACTOR * (size + 2 * CHUNK_BYTES)
        check_room(needed, f"Reading {path}", "Split it into smaller files")
        file.seek(0)
        return file.read()


def _read_text(path: Path, *, private: bool) -> str:
    content = _read_bytes(path)
    return decode_without_guessing(content) if private else decode(content, path).text


def _read_csv_user_data(
    path: Path, wanted: Container[str] | None, *, private: bool
) -> dict[str, Any]:
    """Return the `wanted` users' tweets in the form of a JSON file's "user_data"."""
    user_data: dict[str, Any] = {}
    for tweet in parse_tweets(_read_bytes(path), path, private=private):
        if wanted is None or tweet.user in wanted:
            entry = user_data.setdefault(tweet.user, {"x": [], "y": []})
            entry["x"].append(tweet.text)
            entry["y"].append(tweet.label)
    return user_data


def _read_json_user_data(path: Path, source: str, *, private: bool) -> dict[str, Any]:
    """Return a JSON file's "user_data", whose entries are yet to be checked."""
    build_object = partial(_build_json_object, path=path, has_images=source == "femnist")
    try:
        stored = json.loads(_read_text(path, private=private), object_pairs_hook=build_object)
    except (ValueError, RecursionError) as error:
        raise damaged_file_error(path, error) from None
    if not (isinstance(stored, dict) and isinstance(stored.get("user_data"), dict)):
        raise InputError(f"{path} has no 'user_data'. Give a JSON file in LEAF's format.")
    return stored["user_data"]


def _build_json_object(
    pairs: list[tuple[str, Any]], *, path: Path, has_images: bool
) -> dict[str, Any]:
    """Return one JSON object as soon as it is parsed, with its images packed into an array.

    As Python floats, all of a file's pixels would not fit in memory.
    """
    entry = dict(pairs)
    if len(entry) < len(pairs):
        uses = Counter(key for key, _ in pairs)
        repeated = max(uses, key=uses.__getitem__)
        raise InputError(f"{path} has the key '{repeated}' twice. Keep one.")
    if has_images and isinstance(entry.get("x"), list):
        # What is no array of numbers stays a list, which `_parse_images` refuses by name.
        with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
            entry["x"] = np.array(entry["x"], np.float32)
    return entry


def _parse_examples(entry: Any, source: str, *, where: str) -> UserExamples:
    """Check one user's entry of "user_data", and return it as arrays."""
    if not (isinstance(entry, dict) and isinstance(entry.get("x"), list | np.ndarray)):
        raise InputError(f"{where} has no list 'x'. Give a JSON file in LEAF's format.")
    parse_inputs = _parse_images if source == "femnist" else _parse_texts
    x = parse_inputs(entry["x"], where)

    labels = entry.get("y")
    if labels is None:
        return UserExamples(x, None)
    if not isinstance(labels, list) or len(labels) != len(x):
        raise InputError(f"{where} has {len(x)} examples. Give 'y' one label for each.")
    return UserExamples(x, _parse_labels(labels, source, where))


def _parse_labels(labels: list[Any], source: str, where: str) -> np.ndarray:
    """Return the labels as int64. The class 3 may be written as 3, 3.0 or "3"."""
    classes = CLASSES[source]
    class_of_spelling = {}
    for number in range(classes):
        class_of_spelling[f"{number}"] = number
        class_of_spelling[f"{number}.0"] = number

    spellings = [str(label) for label in labels]
    for spelling in spellings:
        if spelling not in class_of_spelling:
            raise InputError(
                f"{where} has the label {spelling[:MAX_QUOTED_LENGTH]}, and those of {source} run "
                f"from 0 to {classes - 1}. Correct it, or check data.source."
            )
    return np.array([class_of_spelling[spelling] for spelling in spellings], np.int64)


def _parse_images(x: Any, where: str) -> np.ndarray:
    """Return rows of pixels from 0 to 1 as images (n, 28, 28, 1)."""
    if not isinstance(x, np.ndarray) or (len(x) and x[0].size != IMAGE_SIDE**2):
        raise InputError(
            f"{where} has an 'x' that is not {IMAGE_SIDE**2} numbers an image. "
            "Correct it, or check data.source."
        )
    if not ((x >= 0) & (x <= 1)).all():
        raise InputError(f"{where} has a pixel that is not from 0 to 1. Scale them as LEAF does.")
    return x.reshape(-1, IMAGE_SIDE, IMAGE_SIDE, 1)


def _parse_texts(x: Any, where: str) -> np.ndarray:
    """Return the text of each tweet, which is a list of LEAF's fields or just the text."""
    texts = []
    for tweet in x:
        has_fields = isinstance(tweet, list) and len(tweet) > TEXT_INDEX
        text = tweet[TEXT_INDEX] if has_fields else tweet
        if not isinstance(text, str):
            raise InputError(
                f"{where} has an 'x' that is neither a text nor [id, date, query, user, text]. "
                "Correct it, or check data.source."
            )
        texts.append(text)
    return np.array(texts, object)
