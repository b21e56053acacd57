"""Sources, splits and shifts: from files to the clients that each rank holds."""

from importlib import import_module

from aclmpi.config import DataConfig
from aclmpi.data.federation import Federation, federate
from aclmpi.parallel.world import World

# Each source's module has `load(config, seed, world) -> Holdings`, and is imported on use.
SOURCES = {
    "digits": "public",
    "mnist": "public",
    "fashion-mnist": "public",
    "cifar10": "public",
    "cifar100": "public",
    "arrays": "arrays",
}


def load_federation(config: DataConfig, seed: int, world: World) -> Federation:
    """Collective. Each rank ends up with its own clients' examples and no others."""
    source = import_module(f"aclmpi.data.{SOURCES[config.source]}")
    return federate(source.load(config, seed, world), config, seed, world)
