"""The way into the data: loading a run's clients, and reading further examples for it."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import cast

from aclmpi.config import DataConfig
from aclmpi.data.assembly import federate
from aclmpi.data.clients import LoadedClients, SourceModule, SourceOverrides
from aclmpi.data.features.backbone import Backbone
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.features.extraction import (
    describe_extraction,
    find_pixel_levels,
    with_backbone_record,
    with_image_features,
)
from aclmpi.data.federation import Federation
from aclmpi.data.schema import Schema
from aclmpi.distributed.world import World


def load_federation(
    config: DataConfig,
    seed: int,
    world: World,
    fixed: bool = False,
    backbone: Backbone | None = None,
) -> Federation:
    """Return the federation, with this rank's own clients in it. Every rank must call it.

    If `fixed`, no rank can borrow another's clients.
    """
    loaded = load_clients(config, seed, world, backbone=backbone)
    return federate(loaded, config, seed, world, fixed=fixed)


def load_clients(
    config: DataConfig,
    seed: int,
    world: World,
    backbone: Backbone | None = None,
    schema: Schema | None = None,
    private: bool = False,
) -> LoadedClients:
    """Return this rank's clients, as their source has them or as a backbone's features.

    Every rank must call it.
    """
    source = _import_source(config)
    overrides = replace(_backbone_overrides(backbone), schema=schema, private=private)
    if backbone is None:
        return source.load(config, seed, world, overrides)

    # Other ranks may see the cache, so private examples' features stay out of it.
    backbone.caches = not private or config.about_source.dealt
    loaded = source.load(config, seed, world, overrides)  # which encodes any texts as it reads
    if not backbone.for_text:
        backbone.set_levels(loaded.levels or find_pixel_levels(loaded.clients, world))
        loaded = with_image_features(loaded, backbone, world)
    loaded = with_backbone_record(loaded, backbone)
    if private:
        return loaded
    return loaded.with_note(describe_extraction(backbone, world))


def read_new(
    path: Path, config: DataConfig, encoding: Encoding, labelled: bool, backbone: Backbone | None
) -> NewData:
    """Read further examples as a finished run read its own; with their targets if `labelled`."""
    source = _import_source(config)
    data = source.read_new(path, config, encoding, labelled, _backbone_overrides(backbone))
    if backbone and not backbone.for_text:
        return replace(data, x=backbone.encode(data.x))
    return data


def _import_source(config: DataConfig) -> SourceModule:
    """Import the source's module. Some need heavy libraries, so none is imported before use."""
    return cast(SourceModule, import_module(config.about_source.module))


def _backbone_overrides(backbone: Backbone | None) -> SourceOverrides:
    if backbone is None:
        return SourceOverrides()
    if backbone.for_text:
        return SourceOverrides(text=backbone)
    return SourceOverrides(framing=backbone.framing)
