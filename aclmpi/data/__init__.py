"""Sources, splits and shifts: from files to the clients that each rank holds."""

from importlib import import_module
from pathlib import Path

from aclmpi.config import DataConfig
from aclmpi.data.encoding import Encoding, NewData
from aclmpi.data.federation import Federation, federate
from aclmpi.distributed.world import World

# Each source's module has `load` and `read_new`, and is imported on use.
SOURCES = {
    "digits": "public",
    "mnist": "public",
    "fashion-mnist": "public",
    "cifar10": "public",
    "cifar100": "public",
    "femnist": "leaf",
    "sent140": "leaf",
    "arrays": "arrays",
    "table": "table",
    "images": "images",
}


def load_federation(config: DataConfig, seed: int, world: World, fixed: bool = False) -> Federation:
    """Collective. Each rank ends up with its own clients. If `fixed`, it can borrow no others."""
    source = import_module(f"aclmpi.data.{SOURCES[config.source]}")
    return federate(source.load(config, seed, world), config, seed, world, fixed)


def read_new(path: Path, config: DataConfig, encoding: Encoding, labelled: bool) -> NewData:
    """Further examples for a finished run, read as that run read its own."""
    source = import_module(f"aclmpi.data.{SOURCES[config.source]}")
    return source.read_new(path, config, encoding, labelled)
