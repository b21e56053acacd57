"""Columns that would flatter the scores, by naming a repeated subject or giving the label away.

Both are judged from training rows, as counts that are summed over the ranks.
"""

import zlib

import numpy as np

from aclmpi.data.table.features import Feature
from aclmpi.data.table.profiling import MIN_ROWS_TO_JUDGE, NAMED_LIKE_ID, Part
from aclmpi.distributed.world import World

# Larger than this, the counts of a column's values by label are not worth sending.
MAX_CELLS = 2**18
NUMBER_BINS = 256
MIN_SUBJECTS = 10
# Of the errors of always answering the most frequent label, the share that one column may leave.
GIVEN_AWAY = 0.03
SAME_SUBJECT = 0.2


def leak_notes(
    parts: list[Part],
    targets: list[np.ndarray],
    classes: int,
    columns: dict[str, str],
    features: list[Feature],
    subject: str | None,
    world: World,
) -> list[str]:
    """Collective. `targets` has each part's class numbers, and `columns` the names by key."""
    y = np.concatenate(
        [np.zeros(0, np.int64), *(t[p.training] for t, p in zip(targets, parts, strict=True))]
    )
    totals = world.sum(np.bincount(y, minlength=classes))
    if totals.sum() - totals.max() < MIN_ROWS_TO_JUDGE:
        return []

    def tabulated(codes: list[np.ndarray], size: int) -> np.ndarray:
        cells = np.concatenate([np.zeros(0, np.int64), *codes]) * classes + y
        return world.sum(np.bincount(cells, minlength=size * classes)).reshape(size, classes)

    notes, buckets = [], MAX_CELLS // classes
    numbers = {feature.key: feature for feature in features if feature.categories is None}
    used = {feature.key for feature in features}
    for key, name in sorted(columns.items()):
        whole = key not in numbers or all(world.allgather(all(_whole(p, key) for p in parts)))
        # A column that repeats and ends in "index" is a measure, such as that of body mass.
        named = bool(NAMED_LIKE_ID.search(name)) and not key.endswith("index")
        counts = None
        if whole and (named or key in used):
            counts = tabulated([_hashed(part, key, buckets) for part in parts], buckets)
        if key in used:
            table = (
                counts
                if key not in numbers
                else tabulated([_binned(p, numbers[key]) for p in parts], NUMBER_BINS + 1)
            )
            if table is not None and _errors_left(table) <= GIVEN_AWAY:
                notes.append(
                    f"Warning: column '{name}' alone all but gives the label away. If it is not "
                    "known before the label, list it in data.ignore; if it names a patient or a "
                    "recording, in data.subject."
                )
                continue
        if counts is not None and not subject and _repeats(counts, named):
            notes.append(
                f"Warning: column '{name}' looks like an identifier with several rows each. If so, "
                "set data.subject to it; otherwise the test rows have twins in training, and the "
                "scores are too high."
            )
    return notes


def _repeats(counts: np.ndarray, named: bool) -> bool:
    rows = counts.sum(1)[counts.any(1)]
    # Hashes that collide look like repeats, so a crowded table shows nothing.
    if not MIN_SUBJECTS <= len(rows) <= len(counts) / 4 or rows.mean() < 1.5:
        return False
    return named or (len(rows) >= 3 * MIN_SUBJECTS and _errors_left(counts) <= SAME_SUBJECT)


def _errors_left(counts: np.ndarray) -> float:
    """Of guessing each row's label from the other rows with its value, against guessing blind."""
    totals, ranked = counts.sum(0), np.sort(counts, 1)
    top, second = ranked[:, -1], ranked[:, -2]
    right = top[top - 1 > second].sum() + counts[counts.sum(1) == 1, totals.argmax()].sum()
    return float((totals.sum() - right) / (totals.sum() - totals.max()))


def _whole(part: Part, key: str) -> bool:
    return not np.nan_to_num(part.table.numbers(key)[part.rows] % 1).any()


def _hashed(part: Part, key: str, buckets: int) -> np.ndarray:
    column = part.table.words(key)
    hashes = [zlib.crc32(name.encode()) * 2654435761 >> 16 for name in column.keys]
    return (np.array(hashes, np.int64) % buckets)[column.codes[part.rows[part.training]]]


def _binned(part: Part, feature: Feature) -> np.ndarray:
    """Evenly over ±4 deviations, with one more bin for missing."""
    values = part.table.numbers(feature.key)[part.rows[part.training]]
    places = ((values - feature.mean) / feature.std / 8 + 0.5) * NUMBER_BINS
    return np.nan_to_num(places.clip(0, NUMBER_BINS - 1), nan=NUMBER_BINS).astype(np.int64)
