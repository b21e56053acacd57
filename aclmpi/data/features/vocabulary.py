"""From texts to rows of token numbers, by a vocabulary that the ranks agree on."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from aclmpi.data.names import tidy
from aclmpi.distributed.world import World
from aclmpi.models.text import FIRST_WORD, PADDING, UNKNOWN

MAX_WORDS = 10_000
MAX_LENGTH = 256
MIN_USES = 2
BUCKETS = 2**20
# Scripts that put no spaces between words go character by character.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[^\W{_UNSPACED}]+"
TOKEN = re.compile(rf"{_WORD}(?:'{_WORD})*|\S")

T = TypeVar("T")


def tokens(text: str) -> list[str]:
    return TOKEN.findall(tidy(text).casefold().replace("’", "'"))


@dataclass(frozen=True)
class Vocabulary:
    """`words[i]` is token FIRST_WORD + i. A text is its first `length` tokens, padded in front."""

    words: list[str]
    length: int

    @classmethod
    def of(cls, words: list[str], length: int) -> "Vocabulary":
        return cls(sorted(set(tokens(" ".join(words)))), length)

    @property
    def size(self) -> int:
        return FIRST_WORD + len(self.words)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, FIRST_WORD)}

    def encoded(self, texts: Collection[str]) -> np.ndarray:
        rows = np.full((len(texts), self.length), PADDING, np.float32)
        for row, text in zip(rows, texts, strict=True):
            found = [self._numbers.get(token, UNKNOWN) for token in tokens(text)[: self.length]]
            row[self.length - len(found) :] = found
        return rows


def frequent(own: Counter[T], word: Callable[[T], str], least: int, world: World) -> Counter[T]:
    """Collective: all ranks' counts, of the entries whose `word` is used `least` times in all.

    Hashes are counted first, so that a rarer word stays on its rank, unless its hash is also
    another word's. The empty word is no secret.
    """
    buckets = np.array([zlib.crc32(word(e).encode(errors="replace")) for e in own], np.int64)
    size = BUCKETS if world.max(np.array([len(own)]))[0] > 500 else BUCKETS // 64
    uses = world.sum(np.bincount(buckets % size, list(own.values()), size).astype(np.int64))
    told = zip(own.items(), uses[buckets % size], strict=True)
    shared = {entry: n for (entry, n), used in told if used >= least or not word(entry)}
    entries: Counter[T] = Counter()
    for part in world.allgather(shared):
        entries.update(part)
    totals: Counter[str] = Counter({"": least})
    for entry, count in entries.items():
        totals[word(entry)] += count
    return Counter({entry: n for entry, n in entries.items() if totals[word(entry)] >= least})


def learn_vocabulary(texts: Iterable[str], length: int | None, world: World) -> Vocabulary:
    """Collective, from this rank's training texts. By default `length` is the longest one's."""
    own: Counter[str] = Counter()
    longest = 1
    for text in texts:
        found = tokens(text)[: length or MAX_LENGTH]
        own.update(found)
        longest = max(longest, len(found))
    ranked = sorted((-count, word) for word, count in frequent(own, str, MIN_USES, world).items())
    longest = int(world.max(np.array([longest]))[0])
    return Vocabulary([word for _, word in ranked[:MAX_WORDS]], length or longest)
