"""The Python interface. Importing it starts neither MPI nor PyTorch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aclmpi.app.console import Console
from aclmpi.app.running.objects import as_file, is_frame
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.tasks.predictions import Predictions

if TYPE_CHECKING:
    import pandas
    import torch

    from aclmpi.app.serving.models import Models

PathLike = str | os.PathLike[str]


def run(
    config: PathLike | Mapping[str, Any], out: PathLike | None = None, *, resume: bool = False
) -> dict[str, Any]:
    """As `aclmpi run`, but silent. Returns results.json, with the run's folder under "folder".

    A mapping may have a DataFrame as `data.path`, and an object wherever a key names code.
    Under mpirun every rank must call it, and each gets the results or the same InputError.
    """
    from aclmpi.app.running.in_python import run_here

    return run_here(config, Path(out) if out else None, resume, World(), Console(False), True)


def predict(
    run: PathLike,
    data: "PathLike | pandas.DataFrame",
    client: str | None = None,
    method: str | None = None,
    *,
    at: Sequence[float] = (),
    trust_code: bool | None = None,
) -> Predictions:
    """As `aclmpi predict`. `at` has times, for survival. A DataFrame's index gives the `ids`.

    `trust_code` is True for `--trust-code` and False for `--no-code`, here and below.
    """
    from aclmpi.app.serving import predict as prediction

    models = _models(run, trust_code, data)
    with as_file(data) as path:
        found = prediction.predict(
            models, path, None if client is None else str(client), method, at
        )
    if isinstance(data, str | os.PathLike):
        return found
    return replace(found, ids=data.index.tolist(), id_kind="row")


def join(
    run: PathLike,
    data: "PathLike | pandas.DataFrame",
    client: str,
    *,
    trust_code: bool | None = None,
) -> dict[str, Any]:
    """As `aclmpi join`. The result's "models" has the client's model under each method."""
    from aclmpi.app.serving import join as joining

    with as_file(data) as path:
        return joining.join(_models(run, trust_code, data), path, str(client))


def load_model(
    run: PathLike, client: str, method: str | None = None, *, trust_code: bool | None = None
) -> "torch.nn.Module":
    """The client's model in evaluation mode. It takes standardised inputs, and gives logits with
    its prior, or one column with the predicted number or the risk."""
    from aclmpi.app.serving import predict as prediction

    return prediction.client_model(_models(run, trust_code), client, method)


def _models(run: PathLike, trust: bool | None, data: object = None) -> "Models":
    from aclmpi.app.serving.models import Models
    from aclmpi.storage.stored import StoredRun

    models = Models(StoredRun(run), trust)
    if is_frame(data) and (source := models.run.config.data.source) != "table":
        raise InputError(f"A DataFrame is a table, and {run} was trained on {source}. Give a file.")
    return models
