"""The Python interface. Importing it starts neither MPI nor PyTorch."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aclmpi.app.console import Console
from aclmpi.config import load_config
from aclmpi.distributed.guard import guard
from aclmpi.distributed.signals import stop_requests
from aclmpi.distributed.world import World
from aclmpi.tasks.predictions import Predictions

if TYPE_CHECKING:
    import torch

    from aclmpi.app.serving import Models

PathLike = str | os.PathLike[str]


def run(
    config: PathLike | Mapping[str, Any], out: PathLike | None = None, *, resume: bool = False
) -> dict[str, Any]:
    """As `aclmpi run`, but silent. Returns results.json, with the run's folder under "folder".

    Under mpirun every rank must call it, and each gets the results or the same InputError.
    """
    world = World()
    with stop_requests() as stop, guard(world):
        from aclmpi.app import run as experiment
        from aclmpi.storage.folder import default_path

        loaded = world.on_root(partial(load_config, config))
        stem = loaded.data.source if isinstance(config, Mapping) else Path(config).stem
        folder = world.on_root(lambda: Path(out) if out else default_path(stem, resume))
        results = experiment.run(loaded, folder, resume, world, Console(False), stop)
    return results | {"folder": str(folder)}


def predict(
    run: PathLike,
    data: PathLike,
    client: str | None = None,
    method: str | None = None,
    *,
    at: Sequence[float] = (),
    trust_code: bool | None = None,
) -> Predictions:
    """As `aclmpi predict`, for the examples in the file `data`. `at` has times, for survival.

    `trust_code` is True for `--trust-code` and False for `--no-code`, here and below.
    """
    from aclmpi.app import predict as prediction

    return prediction.predict(_models(run, trust_code), Path(data), client, method, at)


def join(
    run: PathLike, data: PathLike, client: str, *, trust_code: bool | None = None
) -> dict[str, Any]:
    """As `aclmpi join`. The result's "models" has the client's model under each method."""
    from aclmpi.app import join as joining

    return joining.join(_models(run, trust_code), Path(data), client)


def load_model(
    run: PathLike, client: str, method: str | None = None, *, trust_code: bool | None = None
) -> "torch.nn.Module":
    """The client's model in evaluation mode. It takes standardised inputs, and gives logits with
    its prior, or one column with the predicted number or the risk."""
    from aclmpi.app import predict as prediction

    return prediction.client_model(_models(run, trust_code), client, method)


def _models(run: PathLike, trust: bool | None) -> "Models":
    from aclmpi.app.serving import Models
    from aclmpi.storage.stored import StoredRun

    return Models(StoredRun(run), trust)
