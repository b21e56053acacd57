"""Sources, splits and shifts: from files to the clients that each rank holds."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

from aclmpi.config import DataConfig
from aclmpi.config.schema import PUBLIC_SOURCES
from aclmpi.data.clients import LoadedClients, SourceOverrides
from aclmpi.data.features.backbone import Backbone, cache_note, usual_levels, with_features
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.federation import Federation, federate
from aclmpi.data.schema import Schema
from aclmpi.distributed.world import World

# Each source's module has `load` and `read_new`, and is imported on use.
SOURCES = {
    "digits": "sources.public",
    "mnist": "sources.public",
    "fashion-mnist": "sources.public",
    "cifar10": "sources.public",
    "cifar100": "sources.public",
    "femnist": "sources.leaf",
    "sent140": "sources.leaf",
    "arrays": "sources.arrays",
    "table": "table",
    "images": "images.source",
}


def load_clients(
    config: DataConfig,
    seed: int,
    world: World,
    backbone: Backbone | None = None,
    schema: Schema | None = None,
    private: bool = False,
) -> LoadedClients:
    """Collective: this rank's clients, as their source has them or as a backbone's features."""
    source = import_module(f"aclmpi.data.{SOURCES[config.source]}")
    if backbone is None:
        return source.load(config, seed, world, SourceOverrides(schema=schema, private=private))
    # Other ranks may see the cache, so private examples' features stay out of it.
    cached = not private or config.source in PUBLIC_SOURCES
    if cached and backbone.for_text:
        backbone.use_cache()
    held = source.load(
        config, seed, world, _given(backbone)._replace(schema=schema, private=private)
    )
    if not backbone.for_text:
        backbone.see(list(held.levels or usual_levels(held, world.public)))
        if cached:
            backbone.use_cache()
    held = with_features(held, backbone, world)
    return held if private else replace(held, notes=[*held.notes, cache_note(backbone, world)])


def load_federation(
    config: DataConfig,
    seed: int,
    world: World,
    fixed: bool = False,
    backbone: Backbone | None = None,
) -> Federation:
    """Collective. Each rank ends up with its own clients. If `fixed`, it can borrow no others."""
    return federate(load_clients(config, seed, world, backbone), config, seed, world, fixed)


def read_new(
    path: Path, config: DataConfig, encoding: Encoding, labelled: bool, backbone: Backbone | None
) -> NewData:
    """Further examples for a finished run, read as that run read its own."""
    source = import_module(f"aclmpi.data.{SOURCES[config.source]}")
    data = source.read_new(path, config, encoding, labelled, _given(backbone))
    return data._replace(x=backbone.encoded(data.x)) if backbone and backbone.framing else data


def _given(backbone: Backbone | None) -> SourceOverrides:
    return SourceOverrides(
        backbone if backbone and backbone.for_text else None, backbone.framing if backbone else None
    )
