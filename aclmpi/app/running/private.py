"""The two steps by which a private run's preparation differs.

First the data is read under a seal, so that only what is public can leave a rank. Last, once
nothing is left to refuse, the training examples move into the vault, and spending begins.
"""

from typing import Any

import numpy as np
import torch

from aclmpi.config import Config, DataConfig
from aclmpi.config.schema import PrivacyConfig
from aclmpi.data.features.backbone import Backbone
from aclmpi.data.federation import Federation
from aclmpi.data.loading import load_clients
from aclmpi.data.schema import Schema
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.sealed import SealedWorld
from aclmpi.distributed.world import World
from aclmpi.methods.privacy import budget_uses
from aclmpi.privacy import budget
from aclmpi.privacy.ledger import Ledger
from aclmpi.privacy.sealing import Sealing
from aclmpi.privacy.vault import Vault
from aclmpi.storage import layout
from aclmpi.storage.folder import RunFolder
from aclmpi.storage.resuming import check_same_run

STORED_RECORD = Label("what an earlier attempt stored of the clients' data", Content.STATISTIC)


def load_sealed(
    config: Config, source: DataConfig, *, world: World, backbone: Backbone | None
) -> Sealing:
    """Read the clients of `source`, sending only what is public. Every rank must call it."""
    privacy = config.privacy
    assert privacy
    schema = Schema(privacy.known) if isinstance(privacy.known, dict) else None
    clients = load_clients(
        source, config.seed, SealedWorld(world), backbone=backbone, schema=schema, private=True
    )
    sealing = Sealing(clients, config, world)

    warning = _large_delta_warning(privacy, sealing.federation.sizes)
    if warning:
        sealing.federation.notes.append(warning)
    return sealing


def _large_delta_warning(privacy: PrivacyConfig, sizes: np.ndarray) -> str | None:
    """Return a warning if δ is so large that the guarantee means little."""
    units = len(sizes) if privacy.unit == "client" else sizes.sum()
    if privacy.delta < 1 / units:
        return None
    return (
        f"Warning: δ is {privacy.delta:g}, at least 1/n for the {units:,} {privacy.unit}s. "
        "A δ that large would also allow publishing one of them; lower privacy.delta."
    )


def open_vault(
    sealing: Sealing,
    config: Config,
    folder: RunFolder,
    *,
    command: str,
    world: World,
    device: torch.device,
) -> tuple[Federation, Vault]:
    """Divide the budget, and make the first releases: the data's scales and label counts.

    Returns the federation, which from here on has no training examples, and the vault that has
    them. Every rank must call it.
    """
    assert config.privacy
    federation = sealing.federation
    record = federation.record()
    world.on_root(lambda: check_same_run(folder, command, config, record))

    uses = budget_uses(config, federation.encoding.task, len(federation.sizes))
    releases = budget.releases(config, federation.encoding, federation.sizes, uses)
    ledger = Ledger(config.privacy, releases, folder, world)
    earlier = world.aggregator.on_root(STORED_RECORD, lambda: _earlier_record(folder))
    return sealing.opened(ledger, earlier, device)


def _earlier_record(folder: RunFolder) -> dict[str, Any] | None:
    """Return the run.json of an attempt that got through planning, whose releases still hold."""
    return folder.read(layout.RECORD) if folder.has(layout.PLAN) else None
