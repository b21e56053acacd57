"""The Python interface. Importing it starts neither MPI nor PyTorch."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from aclmpi.config import load_config
from aclmpi.console import Console
from aclmpi.parallel.guard import guard
from aclmpi.parallel.signals import stop_requests
from aclmpi.parallel.world import World

PathLike = str | os.PathLike[str]


def run(
    config: PathLike | Mapping[str, Any], out: PathLike | None = None, *, resume: bool = False
) -> dict[str, Any]:
    """As `aclmpi run`, but silent. Returns results.json, with the run's folder under "folder".

    Under mpirun every rank must call it, and each gets the results or the same InputError.
    """
    world = World()
    with stop_requests() as stop, guard(world):
        from aclmpi import experiment
        from aclmpi.results.folder import default_path

        loaded = world.on_root(partial(load_config, config))
        stem = loaded.data.source if isinstance(config, Mapping) else Path(config).stem
        folder = world.on_root(lambda: Path(out) if out else default_path(stem, resume))
        results = experiment.run(loaded, folder, resume, world, Console(False), stop)
    return results | {"folder": str(folder)}
