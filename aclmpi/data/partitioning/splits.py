"""Dealing a public set to clients. Pure functions of the labels, the same on every rank."""

from typing import NamedTuple

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.errors import InputError
from aclmpi.seeding import stream

DEFAULT_SIZE = 250
DEFAULT_TEST_SIZE = 300


class Deal(NamedTuple):
    """Each client's rows of the training and the test set, and its planted group if any."""

    train: list[np.ndarray]
    test: list[np.ndarray]
    groups: np.ndarray | None


def blocks(clients: int, groups: int) -> np.ndarray:
    """Each client's group, in consecutive runs with the longer last: 10 in 3 is 3, 3, 4."""
    if groups > clients:
        raise InputError(
            f"{groups} groups cannot be planted in {clients} clients. "
            "Ask for fewer groups or more data.clients."
        )
    return np.repeat(np.arange(groups), np.diff(np.arange(groups + 1) * clients // groups))


def deal(
    config: DataConfig, train_labels: np.ndarray, test_labels: np.ndarray, classes: int, seed: int
) -> Deal:
    stock = np.bincount(train_labels, minlength=classes)
    sizes = _sizes(config, len(train_labels), stream(seed, "sizes"))
    mixes, groups = _mixes(config, stock / stock.sum(), stream(seed, "mixes"))

    rng = stream(seed, "counts")
    counts = np.array([_apportion(n, mix, rng) for n, mix in zip(sizes, mixes, strict=True)])
    if (counts.sum(0) > stock).any():
        counts, mixes = _within_stock(counts, mixes, stock, config.split.kind, rng)

    test_size = config.test_samples or min(DEFAULT_TEST_SIZE, len(test_labels) // config.clients)
    test_counts = np.array([_apportion(max(1, test_size), mix, rng) for mix in mixes])
    test_stock = np.bincount(test_labels, minlength=classes)
    if (test_counts > test_stock).any():
        client, label = np.argwhere(test_counts > test_stock)[0]
        if config.test_samples:
            raise InputError(
                f"Client {client} needs {test_counts[client, label]} test examples of class "
                f"{label}, and there are {test_stock[label]}. Lower data.test_samples."
            )
        room = np.where(test_counts > 0, test_stock / np.maximum(test_counts, 1), 1)
        test_counts = (test_counts * room.min(1, keepdims=True).clip(max=1)).astype(np.int64)
    return Deal(
        _hand_out(counts, train_labels, stream(seed, "train rows")),
        _hand_out(test_counts, test_labels, stream(seed, "test rows")),
        groups,
    )


def _apportion(total: int, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Whole numbers that sum to `total`, each within 1 of its share and right on average."""
    edges = np.cumsum(shares)
    return np.diff(np.floor(edges / edges[-1] * total + rng.random()), prepend=0).astype(np.int64)


def _sizes(config: DataConfig, available: int, rng: np.random.Generator) -> np.ndarray:
    clients = config.clients
    if isinstance(config.sizes, list):
        sizes = np.array(config.sizes)[blocks(clients, len(config.sizes))]
        total = int(sizes.sum())
        if config.samples not in (None, total):
            raise InputError(
                f"data.sizes add up to {total:,}, but data.samples is {config.samples:,}. "
                "Remove data.samples."
            )
    else:
        total = config.samples or min(DEFAULT_SIZE * clients, available * 3 // 4)
    if total > available:
        raise InputError(
            f"{total:,} training examples are asked for, and {config.source} has {available:,}. "
            "Lower data.samples or data.sizes."
        )
    if isinstance(config.sizes, list):
        return sizes
    spare = total - clients * config.min_size
    if spare < 0:
        raise InputError(
            f"{total:,} examples cannot give {clients:,} clients {config.min_size} each. "
            "Raise data.samples, or lower data.clients or data.min_size."
        )
    shares = (
        np.ones(clients) if config.sizes == "equal" else rng.dirichlet([config.sizes] * clients)
    )
    return config.min_size + _apportion(spare, shares, rng)


def _mixes(
    config: DataConfig, overall: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each client's label distribution (clients, classes), and its planted group."""
    split, clients, classes = config.split, config.clients, len(overall)
    if split.kind == "iid":
        return np.tile(overall, (clients, 1)), None
    if split.kind == "dirichlet":
        return rng.dirichlet([split.alpha] * classes, clients), None
    if split.kind == "classes":
        if split.classes > classes:
            raise InputError(
                f"data.split.classes is {split.classes}, and {config.source} has {classes}. "
                "Ask for fewer."
            )
        mixes = np.zeros((clients, classes))
        uses = np.zeros(classes)
        for mix in mixes:
            chosen = np.argsort(uses + rng.random(classes))[: split.classes]
            mix[chosen] = 1 / split.classes
            uses[chosen] += 1
        return mixes, None
    own = _planted_classes(config, classes)
    rest = (own == 0) / np.maximum((own == 0).sum(1, keepdims=True), 1)
    mixes = split.dominance * own / own.sum(1, keepdims=True) + (1 - split.dominance) * rest
    groups = blocks(clients, len(own))
    return (mixes / mixes.sum(1, keepdims=True))[groups], groups


def _planted_classes(config: DataConfig, classes: int) -> np.ndarray:
    """The weight of each class in each planted group (groups, classes)."""
    groups = config.split.groups
    if isinstance(groups, int):
        if groups > classes:
            raise InputError(
                f"{classes} classes cannot dominate {groups} groups. Lower data.split.groups."
            )
        return np.eye(groups)[blocks(classes, groups)].T
    own = np.zeros((len(groups), classes))
    for row, group in zip(own, groups, strict=True):
        if max(group) >= classes:
            raise InputError(
                f"data.split.groups names class {max(group)}, and {config.source} has the "
                f"classes 0 to {classes - 1}. Use those."
            )
        row[list(group)] = list(group.values()) if isinstance(group, dict) else 1
    return own


def _within_stock(
    counts: np.ndarray, mixes: np.ndarray, stock: np.ndarray, kind: str, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Move demand from classes that ran out to those that remain, where the split allows it."""
    wanted = counts.sum(0)
    counts = counts.copy()
    sizes = counts.sum(1)
    for label in np.flatnonzero(wanted > stock):
        counts[:, label] = _apportion(stock[label], counts[:, label], rng) if stock[label] else 0
    left = stock - counts.sum(0)
    mixes = mixes.copy()
    for client in np.flatnonzero(counts.sum(1) < sizes):
        allowed = mixes[client] + (1e-9 if kind in ("iid", "dirichlet") else 0)
        while (missing := sizes[client] - counts[client].sum()) > 0:
            if kind == "planted" or not (allowed * left).any():
                label = np.argmax(wanted - stock)
                raise InputError(
                    f"This split needs {wanted[label]:,} examples of class {label}, and there "
                    f"are {stock[label]:,}. Lower data.samples or data.sizes."
                )
            extra = np.minimum(_apportion(missing, allowed * (left > 0), rng), left)
            counts[client] += extra
            left -= extra
        mixes[client] = counts[client] / sizes[client]
    return counts, mixes


def _hand_out(counts: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Rows for each client. A class that runs out starts again, which only test sets may need."""
    hands: list[list[np.ndarray]] = [[np.zeros(0, np.int64)] for _ in counts]
    for label, wanted in enumerate(counts.T):
        deck = rng.permutation(np.flatnonzero(labels == label))
        ends = np.cumsum(wanted)
        for client in np.flatnonzero(wanted):
            places = np.arange(ends[client] - wanted[client], ends[client])
            hands[client].append(deck[places % len(deck)])
    return [np.sort(np.concatenate(hand)) for hand in hands]
