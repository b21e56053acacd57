"""From texts to rows of token numbers, by a vocabulary that the ranks agree on."""

import itertools
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from aclmpi.data.names import tidy
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.models.text import FIRST_WORD, PADDING, UNKNOWN

MAX_WORDS = 10_000
MAX_LENGTH = 256
MIN_USES = 2
# Hashes of words are counted in buckets. While no rank has many entries, a shorter message does.
BUCKETS = 2**20
FEW_BUCKETS = 2**14
FEW_ENTRIES = 500

# Scripts that put no spaces between words go character by character.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[^\W{_UNSPACED}]+"
TOKEN = re.compile(rf"{_WORD}(?:'{_WORD})*|\S")

ENTRY_COUNT = Label("how many different words or categories a rank has", Content.SCHEMA)
LONGEST_TEXT = Label("the number of tokens in the longest text", Content.SCHEMA)
HASH_COUNTS = Label("exact counts of the hashes of words or categories", Content.COUNTS)
FREQUENT_COUNTS = Label("the frequent words or categories, with exact counts", Content.COUNTS)
NAMED_ENTRIES = Label("the words, categories or classes that clients name", Content.SCHEMA)

Entry = TypeVar("Entry")


def tokenize(text: str) -> list[str]:
    """Return a text's words and punctuation marks, in lower case."""
    return TOKEN.findall(tidy(text).casefold().replace("’", "'"))


@dataclass(frozen=True)
class Vocabulary:
    """The words that a model knows. Its fields are stored in a run's `reader`."""

    words: list[str]  # `words[i]` is token FIRST_WORD + i
    length: int  # of an encoded text, in tokens

    @classmethod
    def from_words(cls, words: list[str], length: int) -> "Vocabulary":
        """Return the vocabulary of the tokens in words that the user has listed."""
        tokens = tokenize(" ".join(words))
        return cls(sorted(set(tokens)), length)

    @property
    def size(self) -> int:
        """The number of different tokens, with padding and the unknown word."""
        return FIRST_WORD + len(self.words)

    def encode(self, texts: Collection[str]) -> np.ndarray:
        """Return the numbers of each text's first `length` tokens, padded in front, as float32."""
        rows = np.full((len(texts), self.length), PADDING, np.float32)
        for row, text in zip(rows, texts, strict=True):
            tokens = tokenize(text)[: self.length]
            numbers = [self._numbers.get(token, UNKNOWN) for token in tokens]
            row[self.length - len(numbers) :] = numbers
        return rows

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, FIRST_WORD)}


def learn_client_vocabulary(
    texts_by_client: Iterable[Iterable[str]],
    length: int | None,
    world: World,
    *,
    authors_by_client: Sequence[Iterable[int]] | None = None,
) -> Vocabulary:
    """Return a vocabulary for all ranks' training texts. Every rank must call it.

    Without a `length`, that of the longest text is taken. Where the rows are guarded, no word is
    counted across clients: each client names the words that are common in its own texts. All
    texts with the same number in `authors_by_client` then count as one.
    """
    if world.aggregator.permits(FREQUENT_COUNTS) and world.aggregator.min_count == 1:
        return learn_vocabulary(itertools.chain.from_iterable(texts_by_client), length, world)

    counts_by_client = []
    longest = 1
    for place, texts in enumerate(texts_by_client):
        authors = authors_by_client[place] if authors_by_client else itertools.count()
        words_by_author: defaultdict[int, set[str]] = defaultdict(set)
        for author, text in zip(authors, texts, strict=False):
            tokens = tokenize(text)[: length or MAX_LENGTH]
            words_by_author[author].update(tokens)  # one author cannot make a word common
            longest = max(longest, len(tokens))
        counts_by_client.append(Counter(itertools.chain.from_iterable(words_by_author.values())))

    namers = name_frequent(counts_by_client, world, min_uses=MIN_USES)
    commonest_first = sorted(namers, key=lambda word: (-namers[word], word))
    if length is None:
        power_of_two = 1 << (longest - 1).bit_length()  # so that it is no one text's length
        length = int(world.aggregator.max(LONGEST_TEXT, np.array([power_of_two]))[0])
    # In alphabetical order, the stored words do not tell how many clients named each.
    return Vocabulary(sorted(commonest_first[:MAX_WORDS]), length)


def name_frequent(
    counts_by_client: Iterable[Counter[Entry]],
    world: World,
    *,
    min_uses: int = 1,
    word_of: Callable[[Entry], str] = str,
) -> Counter[Entry]:
    """Return how many clients of all ranks name each entry. Every rank must call it.

    A client names the entries whose word it uses `min_uses` times, and no fewer than the
    aggregator's `min_count`. No count of rows is sent, and the rank count makes no difference.
    """
    threshold = max(min_uses, world.aggregator.min_count)
    own: Counter[Entry] = Counter()
    for counts in counts_by_client:
        uses: Counter[str] = Counter()
        for entry, count in counts.items():
            uses[word_of(entry)] += count
        own.update(entry for entry in counts if uses[word_of(entry)] >= threshold)

    # The order in which entries were met would tell of the rows, so it is not sent.
    namers: Counter[Entry] = Counter()
    for named in world.aggregator.collect(NAMED_ENTRIES, sorted(own.items(), key=repr)):
        namers.update(dict(named))
    return Counter(dict(sorted(namers.items(), key=repr)))


def learn_vocabulary(texts: Iterable[str], length: int | None, world: World) -> Vocabulary:
    """Return the commonest words of all ranks' training texts. Every rank must call it.

    `texts` are this rank's. Without a `length`, that of the longest text is taken.
    """
    own_counts: Counter[str] = Counter()
    longest = 1
    for text in texts:
        tokens = tokenize(text)[: length or MAX_LENGTH]
        own_counts.update(tokens)
        longest = max(longest, len(tokens))

    counts = count_frequent(own_counts, world, min_uses=MIN_USES)
    commonest_first = sorted(counts, key=lambda word: (-counts[word], word))
    longest = int(world.aggregator.max(LONGEST_TEXT, np.array([longest]))[0])
    return Vocabulary(commonest_first[:MAX_WORDS], length or longest)


def count_frequent(
    own_counts: Counter[Entry],
    world: World,
    *,
    min_uses: int,
    word_of: Callable[[Entry], str] = str,
) -> Counter[Entry]:
    """Return all ranks' counts of the entries whose word is used at least `min_uses` times in all.

    Several entries may have one word, as the spellings of a category do. The empty word is always
    kept. Every rank must call it.
    """
    candidates = _possibly_frequent(own_counts, world, min_uses, word_of)
    counts = _add_up_exact_counts(candidates, world)

    uses = Counter({"": min_uses})
    for entry, count in counts.items():
        uses[word_of(entry)] += count
    return Counter(
        {entry: count for entry, count in counts.items() if uses[word_of(entry)] >= min_uses}
    )


def _possibly_frequent(
    own_counts: Counter[Entry], world: World, min_uses: int, word_of: Callable[[Entry], str]
) -> dict[Entry, int]:
    """Return this rank's entries whose word's hash is used `min_uses` times over all ranks.

    A rarer word thus stays on its rank, unless its hash is also another word's. The empty word is
    no secret.
    """
    most_entries = world.aggregator.max(ENTRY_COUNT, np.array([len(own_counts)]))[0]
    bucket_count = BUCKETS if most_entries > FEW_ENTRIES else FEW_BUCKETS
    words = [word_of(entry) for entry in own_counts]
    hashes = [zlib.crc32(word.encode(errors="replace")) for word in words]
    buckets = np.array(hashes, np.int64) % bucket_count
    own_uses = np.bincount(buckets, weights=list(own_counts.values()), minlength=bucket_count)
    uses = world.aggregator.sum(HASH_COUNTS, own_uses.astype(np.int64))

    candidates = {}
    for entry, word, bucket_uses in zip(own_counts, words, uses[buckets], strict=True):
        if bucket_uses >= min_uses or not word:
            candidates[entry] = own_counts[entry]
    return candidates


def _add_up_exact_counts(own_counts: dict[Entry, int], world: World) -> Counter[Entry]:
    """Return the sum of the ranks' counts. Every rank sees each other rank's own."""
    total: Counter[Entry] = Counter()
    for counts in world.aggregator.collect(FREQUENT_COUNTS, own_counts):
        total.update(counts)
    return total
