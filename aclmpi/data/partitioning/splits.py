"""Dealing a public data set's rows out to simulated clients.

These are pure functions of the labels and the seed, so every rank finds the same deal. `counts`
is (clients, classes) throughout, and `stock` has the number of examples of each class.
"""

from dataclasses import dataclass

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.partitioning.label_mixes import consecutive_groups, draw_label_mixes
from aclmpi.errors import InputError
from aclmpi.seeding import stream

# Examples for each client, where the config does not say and the data set has enough.
DEFAULT_SIZE = 250
DEFAULT_TEST_SIZE = 300
# The share that lets a client fall back on a class outside its mix, once its own have run out.
FALLBACK_SHARE = 1e-9


@dataclass(frozen=True, kw_only=True)
class Deal:
    """The rows that each client gets, in ascending order."""

    train: list[np.ndarray]  # of the training set; no row goes to two clients
    test: list[np.ndarray]  # of the test set; clients may share rows
    groups: np.ndarray | None  # each client's group, if the split plants any


def deal(
    config: DataConfig,
    train_labels: np.ndarray,
    test_labels: np.ndarray,
    *,
    classes: int,
    seed: int,
) -> Deal:
    """Deal rows to the clients. A client's test rows follow the label mix of its training rows."""
    stock = np.bincount(train_labels, minlength=classes)
    sizes = _draw_sizes(config, len(train_labels), stream(seed, "sizes"))
    wanted = draw_label_mixes(config, stock / stock.sum(), stream(seed, "mixes"))

    rng = stream(seed, "counts")
    mixes = wanted.shares
    counts = np.array([_apportion(size, mix, rng) for size, mix in zip(sizes, mixes, strict=True)])
    if (counts.sum(0) > stock).any():
        counts, mixes = _fit_to_stock(counts, mixes, stock, split_kind=config.split.kind, rng=rng)

    test_stock = np.bincount(test_labels, minlength=classes)
    test_counts = _draw_test_counts(config, mixes, test_stock, rng)
    return Deal(
        train=_hand_out(counts, train_labels, stream(seed, "train rows")),
        test=_hand_out(test_counts, test_labels, stream(seed, "test rows")),
        groups=wanted.groups,
    )


def _apportion(total: int, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return whole numbers that sum to `total`, each within 1 of its share and right on average."""
    edges = np.cumsum(shares)
    whole_edges = np.floor(edges / edges[-1] * total + rng.random())
    return np.diff(whole_edges, prepend=0).astype(np.int64)


def _draw_sizes(config: DataConfig, available: int, rng: np.random.Generator) -> np.ndarray:
    """Return each client's number of training examples, as `data.sizes` asks."""
    if isinstance(config.sizes, list):
        return _listed_sizes(config, config.sizes, available)

    clients = config.clients
    total = config.samples or min(DEFAULT_SIZE * clients, available * 3 // 4)
    _check_available(total, available, config.source)
    spare = total - clients * config.min_size
    if spare < 0:
        raise InputError(
            f"{total:,} examples cannot give {clients:,} clients {config.min_size} each. "
            "Raise data.samples, or lower data.clients or data.min_size."
        )
    if config.sizes == "equal":
        shares = np.ones(clients)
    else:
        concentration = config.sizes
        shares = rng.dirichlet([concentration] * clients)
    return config.min_size + _apportion(spare, shares, rng)


def _listed_sizes(config: DataConfig, listed: list[int], available: int) -> np.ndarray:
    """Return each client's size, where each of the `listed` sizes serves a run of clients."""
    sizes = np.array(listed)[consecutive_groups(config.clients, len(listed))]
    total = int(sizes.sum())
    if config.samples not in (None, total):
        raise InputError(
            f"data.sizes add up to {total:,}, but data.samples is {config.samples:,}. "
            "Remove data.samples."
        )
    _check_available(total, available, config.source)
    return sizes


def _check_available(total: int, available: int, source: str) -> None:
    if total > available:
        raise InputError(
            f"{total:,} training examples are asked for, and {source} has {available:,}. "
            "Lower data.samples or data.sizes."
        )


def _fit_to_stock(
    counts: np.ndarray,
    mixes: np.ndarray,
    stock: np.ndarray,
    *,
    split_kind: str,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return counts and mixes in which demand has moved from exhausted classes to those left.

    Every client keeps its size. Under `iid` and `dirichlet` it may take any class, and under
    `classes` only more of its own. A `planted` split is refused, as it would lose its groups.
    """
    demand = counts.sum(0)
    sizes = counts.sum(1)
    counts = _ration(counts, stock, rng)
    mixes = mixes.copy()
    left = stock - counts.sum(0)
    fallback = FALLBACK_SHARE if split_kind in ("iid", "dirichlet") else 0

    for client in np.flatnonzero(counts.sum(1) < sizes):
        preferences = mixes[client] + fallback
        while counts[client].sum() < sizes[client]:
            if split_kind == "planted" or not (preferences * left).any():
                raise _shortage_error(demand, stock)
            missing = sizes[client] - counts[client].sum()
            asked = _apportion(missing, preferences * (left > 0), rng)
            granted = np.minimum(asked, left)
            counts[client] += granted
            left -= granted
        mixes[client] = counts[client] / sizes[client]
    return counts, mixes


def _ration(counts: np.ndarray, stock: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the counts, with each class that is in short supply shared out pro rata."""
    rationed = counts.copy()
    for label in np.flatnonzero(counts.sum(0) > stock):
        if stock[label]:
            rationed[:, label] = _apportion(stock[label], counts[:, label], rng)
        else:
            rationed[:, label] = 0
    return rationed


def _shortage_error(demand: np.ndarray, stock: np.ndarray) -> InputError:
    label = np.argmax(demand - stock)
    return InputError(
        f"This split needs {demand[label]:,} examples of class {label}, and there "
        f"are {stock[label]:,}. Lower data.samples or data.sizes."
    )


def _draw_test_counts(
    config: DataConfig, mixes: np.ndarray, stock: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each client's test examples of each class, never more than the class has.

    A test set of the default size shrinks to fit. One of `data.test_samples` is refused.
    """
    size = config.test_samples or min(DEFAULT_TEST_SIZE, int(stock.sum()) // config.clients)
    counts = np.array([_apportion(max(1, size), mix, rng) for mix in mixes])
    too_many = counts > stock
    if not too_many.any():
        return counts

    if config.test_samples:
        client, label = np.argwhere(too_many)[0]
        raise InputError(
            f"Client {client} needs {counts[client, label]} test examples of class "
            f"{label}, and there are {stock[label]}. Lower data.test_samples."
        )
    room_by_class = np.where(counts > 0, stock / np.maximum(counts, 1), 1)
    shrinkage = room_by_class.min(1, keepdims=True).clip(max=1)
    return (counts * shrinkage).astype(np.int64)


def _hand_out(counts: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return each client's rows, dealt from a shuffled deck of each class.

    A deck that runs out starts again, which only test sets may need.
    """
    hands: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] for _ in counts]
    for label, wanted in enumerate(counts.T):
        deck = rng.permutation(np.flatnonzero(labels == label))
        ends = np.cumsum(wanted)
        for client in np.flatnonzero(wanted):
            places = np.arange(ends[client] - wanted[client], ends[client])
            hands[client].append(deck[places % len(deck)])
    return [np.sort(np.concatenate(hand)) for hand in hands]
