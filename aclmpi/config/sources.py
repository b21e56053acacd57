"""The sources of data: the module that reads each, and the keys of `data` that it takes."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Source:
    """What is known of a source before its module is imported."""

    module: str  # it has `load` and `read_new`
    keys: tuple[str, ...] = ()  # those that it takes, of the keys that not every source does
    needs_path: bool = True
    dealt: bool = False  # whether it is a public set, dealt out to simulated clients
    text: bool = False  # whether every example is a text
    in_python: bool = False  # whether its data are the user's objects, and not files


# The source of the user's data sets. A function that returns them may stand in its place.
DATASET = "dataset"
FUNCTION_NAME = r"[\w.]+:[\w.]+"
# The keys of `data` that Python passes objects in, and that such a function returns.
DATASET_PARTS = ("train", "test", "partition", "test_partition")

_TABLE_KEYS = (
    *("label", "client", "text", "test_column", "ignore", "numeric", "categorical", "event"),
    *("subject", "missing", "decimal", "header", "sheet", "min_count", "match_case", "tokens"),
    *("event_value", "max_categories", "dates", "outliers"),
    "test_share",
)
_PUBLIC = Source(
    module="aclmpi.data.sources.public",
    keys=("samples", "test_samples", "sizes", "shift", "clients", "min_size", "split"),
    needs_path=False,
    dealt=True,
)
_LEAF = Source(
    module="aclmpi.data.sources.leaf",
    keys=("clients", "min_size", "test_share"),
    needs_path=False,
)

SOURCES = {
    "table": Source(module="aclmpi.data.table", keys=_TABLE_KEYS),
    "images": Source(
        module="aclmpi.data.images.source", keys=("match_case", "test_share", "memory")
    ),
    "arrays": Source(module="aclmpi.data.sources.arrays", keys=("scale", "memory")),
    DATASET: Source(
        module="aclmpi.data.sources.datasets",
        keys=(
            *("clients", "split", "samples", "test_samples", "sizes", "min_size", "test_share"),
            *("label", "client", "text", "ignore", "tokens", "scale", "memory"),
        ),
        needs_path=False,
        in_python=True,
    ),
    "digits": _PUBLIC,
    "mnist": _PUBLIC,
    "fashion-mnist": _PUBLIC,
    "cifar10": _PUBLIC,
    "cifar100": replace(_PUBLIC, keys=(*_PUBLIC.keys, "coarse")),
    "femnist": _LEAF,
    "sent140": replace(_LEAF, keys=(*_LEAF.keys, "tokens"), text=True),
}


def kind_of_source(source: str) -> str:
    """Return the name in SOURCES that a value of `data.source` stands for."""
    return DATASET if re.fullmatch(FUNCTION_NAME, source) else source


def sources_by_key() -> dict[str, tuple[str, ...]]:
    """Return, for each key that not every source takes, the names of those that do."""
    takers: dict[str, tuple[str, ...]] = {}
    for name, source in SOURCES.items():
        for key in source.keys:
            takers[key] = (*takers.get(key, ()), name)
    return takers
