"""Reading a run's data on all ranks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from aclmpi.app.running.own_data import open_source
from aclmpi.app.running.private import load_sealed
from aclmpi.config import Config, DataConfig
from aclmpi.data.assembly import federate
from aclmpi.data.checking.findings import NOT_CHECKED, as_notes
from aclmpi.data.checking.sources import check_clients
from aclmpi.data.features.backbone import Backbone, load_backbone
from aclmpi.data.federation import Federation
from aclmpi.data.loading import load_clients, read_new
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.sealed import SealedWorld
from aclmpi.distributed.world import World
from aclmpi.plugins import Code
from aclmpi.privacy.sealing import Sealing
from aclmpi.storage.folder import RunFolder
from aclmpi.storage.resuming import backbone_follows_library

ALIGNMENT_EXAMPLES = Label("the alignment examples, which belong to no client", Content.PUBLIC)


@dataclass(frozen=True, kw_only=True)
class LoadedData:
    """A run's clients as they were read, before anything is spent on them."""

    federation: Federation
    backbone: Backbone | None  # whose features the examples are
    sealing: Sealing | None = None  # which holds a private run's training examples


def load_data(
    config: Config,
    *,
    world: World,
    device: torch.device,
    code: Code,
    frame: Path | None,
    folder: RunFolder | None = None,
) -> LoadedData:
    """Read this rank's clients, from `frame` if a DataFrame was given.

    They are read as they were by any run that `folder` holds. Every rank must call it.
    """
    source, own = open_source(config, code, world)
    if frame:
        source = source.model_copy(update={"path": frame})
    backbone = load_configured_backbone(config, source, world, device, folder=folder)

    if config.privacy:
        sealing = load_sealed(config, source, world=world, own=own, backbone=backbone)
        sealing.federation.notes.append(NOT_CHECKED)
        return LoadedData(federation=sealing.federation, backbone=backbone, sealing=sealing)

    fixed = config.train.placement == "fixed"
    world = reading_world(config, world)
    clients = load_clients(source, config.seed, world, own=own, backbone=backbone)
    federation = federate(clients, source, config.seed, world, fixed=fixed)
    checked = check_clients(clients, source, world)
    federation.findings = checked.findings
    federation.notes = [*as_notes(checked.findings), *federation.notes, *checked.notes]
    return LoadedData(federation=federation, backbone=backbone)


def load_configured_backbone(
    config: Config,
    source: DataConfig,
    world: World,
    device: torch.device,
    *,
    folder: RunFolder | None = None,
) -> Backbone | None:
    """Return the backbone that the config names, if any. Every rank must call it."""
    if not config.model.backbone:
        return None
    tuned = config.model.lora is not None
    follows = world.on_root(lambda: folder is None or backbone_follows_library(folder))
    return load_backbone(
        config.model.backbone, source, world, device, tuned=tuned, follows_library=follows
    )


def reading_world(config: Config, world: World) -> World:
    """Return the world for a source. Under disclosure, an error is told only where it arises."""
    return SealedWorld(world) if config.disclosure else world


def read_alignment_examples(
    path: Path, source: DataConfig, loaded: LoadedData, world: World
) -> np.ndarray:
    """Return FedHeNN's public examples, which rank 0 reads as it did the clients' own.

    Every rank must call it.
    """

    def read() -> np.ndarray:
        encoding = loaded.federation.encoding
        return read_new(path, source, encoding, labelled=False, backbone=loaded.backbone).x

    return world.aggregator.on_root(ALIGNMENT_EXAMPLES, read)
