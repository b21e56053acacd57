"""The steps by which a private run's preparation differs."""

from functools import partial
from typing import Any

import torch

from aclmpi.config import Config, DataConfig
from aclmpi.config.defaults import with_private_defaults
from aclmpi.data.features.backbone import Backbone
from aclmpi.data.federation import Federation
from aclmpi.data.loading import load_clients
from aclmpi.data.schema import Schema
from aclmpi.distributed.sealed import SealedWorld
from aclmpi.distributed.world import World
from aclmpi.methods.privacy import budget_uses
from aclmpi.privacy import budget
from aclmpi.privacy.ledger import Ledger
from aclmpi.privacy.sealing import Sealing
from aclmpi.privacy.vault import Vault
from aclmpi.storage.folder import RunFolder


def sealed(config: Config, source: DataConfig, world: World, backbone: Backbone | None) -> Sealing:
    """Collective."""
    assert config.privacy
    known = config.privacy.known
    schema = Schema(known) if isinstance(known, dict) else None
    held = load_clients(source, config.seed, SealedWorld(world), backbone, schema, private=True)
    sealing = Sealing(held, config, world)
    sizes = sealing.federation.sizes
    count = len(sizes) if config.privacy.unit == "client" else sizes.sum()
    if config.privacy.delta >= 1 / count:
        sealing.federation.notes.append(
            f"Warning: δ is {config.privacy.delta:g}, at least 1/n for the {count:,} "
            f"{config.privacy.unit}s. A δ that large would also allow publishing one of them; "
            "lower privacy.delta."
        )
    return sealing


def fill_private_defaults(config: Config, federation: Federation) -> Config:
    steps = budget.steps_for(config, federation.sizes)
    return with_private_defaults(
        config, steps, len(federation.sizes), federation.encoding.task.defaults
    )


def opened(
    sealing: Sealing, config: Config, folder: RunFolder, command: str, device: torch.device
) -> tuple[Federation, Vault]:
    """Collective. The first release is made here, once nothing is left to refuse."""
    assert config.privacy
    world, federation = sealing.world, sealing.federation
    world.on_root(partial(folder.check_same, command, config, federation.record()))
    uses = budget_uses(config, federation.encoding.task, len(federation.sizes))
    wanted = budget.releases(config, federation.encoding, federation.sizes, uses)
    ledger = Ledger(config.privacy, wanted, folder, world)

    def stored() -> dict[str, Any] | None:
        return folder.read("run.json") if folder.has("plan.json") else None

    return sealing.opened(ledger, world.on_root(stored), device)
