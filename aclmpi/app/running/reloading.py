"""Making sure that a run's stored models are the ones that it trained and scored.

Before training, what never changes in a network is stored once. After it, the models are loaded
as `predict` loads them, and must give the run's scores.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.app.running.handout import HandedModel, TrainedMethod
from aclmpi.app.running.preparation import Setup
from aclmpi.app.serving.group_models import GroupModel
from aclmpi.app.serving.served_run import ClientModel, ServedRun
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.models import is_built_in
from aclmpi.models.scopes import adopt_stored_frozen, frozen_state
from aclmpi.models.state import State, constants_of, load_constants
from aclmpi.seeding import stream
from aclmpi.storage import layout
from aclmpi.storage.folder import RunFolder
from aclmpi.storage.networks import NetworkFiles
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.scores import Scored

# So many models of each method are checked, each on so many test examples of one client.
MAX_MODELS = 8
MAX_ROWS = 32
MADE_UP_ROWS = 8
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
    """Raise InputError unless the stored models give the records that were `scored` in training.

    Return any notes for the user. For networks that are not built in, also store the
    fingerprints by which serving notices changed code. Only rank 0 calls it, on its own clients.
    """
    served = _serve(setup, folder, results)
    replays = (
        _replay_test_rows(setup, served, method, slot, scored[method])
        for method, entry in served.run.methods.items()
        for slot in _slots_to_check(setup, np.array(entry["groups"]))
    )
    return _judge(replays, folder)


def check_served_without_rows(
    setup: Setup, folder: RunFolder, results: dict[str, Any], methods: list[TrainedMethod]
) -> list[str]:
    """Do as `check_served` does, on made-up examples, for a run that keeps no records.

    Its models must answer in serving as they do when they are handed out to be scored.
    """
    served = _serve(setup, folder, results)
    everyone = np.arange(len(setup.data.federation.names))
    replays = (
        _replay_made_up_rows(setup, served, method, client)
        for method in methods
        for client in _one_for_each_model(setup, everyone, method.groups)
    )
    return _judge(replays, folder)


def _serve(setup: Setup, folder: RunFolder, results: dict[str, Any]) -> ServedRun:
    """Open the run as `predict` does. A backbone that is on the CPU is not loaded a second time."""
    served = ServedRun(StoredRun(folder.path, results), code=setup.code)
    if setup.data.device.type == "cpu":
        served.backbone = setup.backbone
    return served


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What a model, as it is served, makes of a few examples, and what it should."""

    method: str
    number: int
    model: GroupModel
    found: np.ndarray
    expected: np.ndarray
    steady: bool  # whether two of the examples got the same outputs in a batch of their own


def _judge(replays: Iterable[Replay], folder: RunFolder) -> list[str]:
    """Refuse a steady model that answers wrongly. Store the fingerprints, or return a warning."""
    has_outside_network = folder.has(layout.CONSTANTS)
    fingerprints = {}
    all_steady = True
    for replay in replays:
        if not replay.steady:
            all_steady = False
            continue
        tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * np.abs(replay.expected)
        if (np.abs(replay.found - replay.expected) > tolerance).any():
            raise InputError(
                f"The stored model {replay.number} of {replay.method} does not answer as the "
                "trained one did, so the run is not finished. Keep all that the model learns or "
                "draws at random in parameters and buffers (register_buffer), and train again."
            )
        fingerprint = replay.model.fingerprint() if has_outside_network else None
        if fingerprint is not None:
            fingerprints[replay.method, replay.number] = fingerprint
    if not all_steady:
        return [UNSTEADY_WARNING]
    if fingerprints:
        folder.network_files.write_fingerprints(fingerprints)
    return []


def _slots_to_check(setup: Setup, groups: np.ndarray) -> list[int]:
    """Return the slots of some of this rank's clients that have test examples."""
    federation = setup.data.federation
    held = federation.mine.tolist()
    tested = federation.mine[federation.test_sizes[federation.mine] > 0]
    return [held.index(client) for client in _one_for_each_model(setup, tested, groups)]


def _one_for_each_model(setup: Setup, clients: np.ndarray, groups: np.ndarray) -> list[int]:
    """Return up to MAX_MODELS of `clients`, no two with the same model in `groups`.

    One client of each architecture comes first.
    """
    _, first_of_architecture = np.unique(setup.architectures.of_client[clients], return_index=True)
    candidates = np.concatenate([clients[first_of_architecture], clients])
    _, first_of_model = np.unique(groups[candidates], return_index=True)
    return candidates[np.sort(first_of_model)[:MAX_MODELS]].tolist()


def _replay_test_rows(
    setup: Setup, served: ServedRun, method: str, slot: int, scored: Scored
) -> Replay:
    """Return the replay of the first test examples of the client at `slot`."""
    federation = setup.data.federation
    client = federation.mine[slot]
    x, y = federation.test.of(slot)
    assigned = served.client_model(federation.names[client], method)
    model = served.load_model(method, assigned.number)
    outputs, steady = _served_outputs(served, model, assigned, np.asarray(x[:MAX_ROWS]))
    records = served.task.records(outputs, torch.from_numpy(y[:MAX_ROWS])).numpy()

    first_row = int(federation.test_sizes[:client].sum())
    expected = scored.records[first_row : first_row + len(records), : served.task.record_width]
    return Replay(
        method=method,
        number=assigned.number,
        model=model,
        # The first column may be whether the likeliest class is right, which a tie decides.
        found=records[:, 1:],
        expected=expected[:, 1:],
        steady=steady,
    )


def _replay_made_up_rows(
    setup: Setup, served: ServedRun, method: TrainedMethod, client: int
) -> Replay:
    """Return the replay of a client's model on inputs within a deviation above the mean."""
    encoding = served.encoding
    draws = stream(0, "made-up examples").random((MADE_UP_ROWS, *encoding.shape))
    x = (np.array(encoding.mean) + np.array(encoding.std) * draws).astype(np.float32)
    assigned = served.client_model(served.run.clients[client], method.name)
    model = served.load_model(method.name, assigned.number)
    outputs, steady = _served_outputs(served, model, assigned, x)

    state = served.run.model(method.name, assigned.number)
    handed = HandedModel(method, assigned.number, state, setup)
    return Replay(
        method=method.name,
        number=assigned.number,
        model=model,
        found=outputs.numpy(),
        expected=handed.outputs(client, x).cpu().numpy(),
        steady=steady,
    )


def _served_outputs(
    served: ServedRun, model: GroupModel, assigned: ClientModel, x: np.ndarray
) -> tuple[Tensor, bool]:
    """Return a client's outputs for `x`, and whether its first two rows get the same ones alone."""
    module = model.for_all_clients()
    rows = torch.arange(len(x))
    places = torch.full_like(rows, assigned.place)
    outputs = served.inference.outputs(module, x, rows, places)
    again = served.inference.outputs(module, x, rows[:2], places)
    steady = torch.allclose(
        again,
        outputs[:2],
        rtol=RELATIVE_TOLERANCE / 10,
        atol=ABSOLUTE_TOLERANCE / 10,
        equal_nan=True,
    )
    return outputs + assigned.offsets, steady
