"""Making sure that a run's stored models are the ones that it trained and scored.

Before training, what never changes in a network is stored once. After it, the models are loaded
as `predict` loads them, and must give the run's scores.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from aclmpi.app.running.preparation import Setup
from aclmpi.app.serving.group_models import GroupModel
from aclmpi.app.serving.served_run import ServedRun
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.models import is_built_in
from aclmpi.models.scopes import adopt_stored_frozen, frozen_state
from aclmpi.models.state import State, constants_of, load_constants
from aclmpi.storage import layout
from aclmpi.storage.folder import RunFolder
from aclmpi.storage.networks import NetworkFiles
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.scores import Scored

# So many models of each method are checked, each on so many test examples of one client.
MAX_MODELS = 8
MAX_ROWS = 32
# Wide enough for a GPU's rounding against a CPU's.
RELATIVE_TOLERANCE = 1e-2
ABSOLUTE_TOLERANCE = 2e-3

UNSTEADY_WARNING = (
    "Warning: the model's answer is random, or depends on the other examples of "
    "its batch, so predictions will differ from those that were scored."
)


def store_fixed_tensors(setup: Setup, folder: RunFolder) -> None:
    """Store the constants and frozen tensors of each network that is not built in.

    They may be random, so a resumed run takes the stored ones in place of its own. Every rank
    must call it, before training.
    """
    world = setup.everyone.world
    files = folder.network_files
    for place, config in enumerate(setup.architectures.configs):
        if is_built_in(config):
            continue
        template = setup.architectures.templates[place]
        constants = world.on_root(partial(_store_constants, files, place, template))
        load_constants(template, constants)
        adopt_stored_frozen(template, _store_frozen(files, place, template, world))


def _store_constants(files: NetworkFiles, place: int, template: nn.Module) -> State:
    """Write a network's constants unless the folder has them, and return the folder's."""
    if not files.has_architecture(place):
        files.write_constants(place, constants_of(template))
    return files.constants(place)


def _store_frozen(files: NetworkFiles, place: int, template: nn.Module, world: World) -> State:
    """Write a network's frozen tensors unless the folder has them, and return the folder's.

    Every rank must call it. All ranks begin with the same network, so only an earlier attempt's
    tensors need to be sent.
    """
    if world.on_root(partial(files.has_frozen, place)):
        return world.on_root(partial(files.frozen, place))
    frozen = frozen_state(template)
    if frozen:
        world.on_root(partial(files.write_frozen, place, frozen))
    return frozen


def check_served(
    setup: Setup, folder: RunFolder, results: dict[str, Any], scored: dict[str, Scored]
) -> list[str]:
    """Raise InputError unless the stored models answer as they did when they were `scored`.

    Return any notes for the user. For networks that are not built in, also store the
    fingerprints by which serving notices changed code. Only rank 0 calls it, on its own clients.
    """
    run = StoredRun(folder.path, results)
    served = ServedRun(run, code=setup.code)
    has_outside_network = run.has(layout.CONSTANTS)
    fingerprints = {}
    all_steady = True
    for method, entry in run.methods.items():
        for slot in _slots_to_check(setup, np.array(entry["groups"])):
            replay = _replay(setup, served, method, slot)
            if not replay.steady:
                all_steady = False
                continue
            _check_same_records(replay, scored[method], method)
            fingerprint = replay.model.fingerprint() if has_outside_network else None
            if fingerprint is not None:
                fingerprints[method, replay.number] = fingerprint
    if not all_steady:
        return [UNSTEADY_WARNING]
    if fingerprints:
        folder.network_files.write_fingerprints(fingerprints)
    return []


def _slots_to_check(setup: Setup, groups: np.ndarray) -> np.ndarray:
    """Return the slots of some of this rank's tested clients, no two with the same model.

    One client of each architecture comes first. `groups` has each client's model.
    """
    federation = setup.data.federation
    tested = np.flatnonzero(federation.test_sizes[federation.mine])
    architectures = setup.architectures.of_client[federation.mine[tested]]
    _, first_of_architecture = np.unique(architectures, return_index=True)
    candidates = np.concatenate([tested[first_of_architecture], tested])
    _, first_of_model = np.unique(groups[federation.mine[candidates]], return_index=True)
    return candidates[np.sort(first_of_model)[:MAX_MODELS]]


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What a stored model makes of one client's first test examples."""

    number: int
    model: GroupModel
    records: np.ndarray
    first_row: int  # where these examples begin among those of all clients
    steady: bool  # whether two of them got the same outputs again, in a batch of their own


def _replay(setup: Setup, served: ServedRun, method: str, slot: int) -> Replay:
    """Load the model of the client at `slot`, and run it on that client's first test examples."""
    federation = setup.data.federation
    client = federation.mine[slot]
    x, y = federation.test.of(slot)
    assigned = served.client_model(federation.names[client], method)
    model = served.load_model(method, assigned.number)
    module = model.for_all_clients()

    rows = torch.arange(min(len(x), MAX_ROWS))
    places = torch.full_like(rows, assigned.place)
    outputs = served.inference.outputs(module, x, rows, places)
    records = served.task.records(outputs + assigned.offsets, torch.from_numpy(y)[rows])
    again = served.inference.outputs(module, x, rows[:2], places)
    steady = torch.allclose(
        again,
        outputs[:2],
        rtol=RELATIVE_TOLERANCE / 10,
        atol=ABSOLUTE_TOLERANCE / 10,
        equal_nan=True,
    )
    return Replay(
        number=assigned.number,
        model=model,
        records=records.numpy(),
        first_row=int(federation.test_sizes[:client].sum()),
        steady=steady,
    )


def _check_same_records(replay: Replay, scored: Scored, method: str) -> None:
    expected = scored.records[replay.first_row : replay.first_row + len(replay.records)]
    tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * np.abs(expected)
    differs = np.abs(replay.records - expected) > tolerance
    # The first column may be whether the likeliest class is right, which a tie decides.
    if differs[:, 1:].any():
        raise InputError(
            f"The stored model {replay.number} of {method} does not answer as the trained "
            "one did, so the run is not finished. Keep all that the model learns or draws "
            "at random in parameters and buffers (register_buffer), and train again."
        )
