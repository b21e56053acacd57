"""The last step of a run: its models, loaded as `predict` loads them, must give its scores."""

from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from aclmpi.app.running.preparation import Setup
from aclmpi.app.serving.models import Models
from aclmpi.errors import InputError
from aclmpi.models import is_built_in
from aclmpi.models.state import State, constants_of, load_constants
from aclmpi.storage.files import write_bytes
from aclmpi.storage.folder import CONSTANTS, RunFolder
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.scores import Scored

# Of each method, on the clients that rank 0 holds.
MAX_MODELS, MAX_ROWS = 8, 32
# Wide enough for a GPU's rounding against a CPU's.
RELATIVE, ABSOLUTE = 1e-2, 2e-3


def keep_constants(setup: Setup, folder: RunFolder) -> None:
    """Collective. They are stored before training, so that a resumed run has the same ones."""
    architectures, world = setup.architectures, setup.everyone.world
    outside = [place for place, c in enumerate(architectures.configs) if not is_built_in(c)]

    def stored() -> State:
        if not folder.has(CONSTANTS):
            own = {f"{p}/": torch.zeros(0) for p in outside}
            for place in outside:
                constants = constants_of(architectures.templates[place])
                own |= {f"{place}/{name}": value for name, value in constants.items()}
            write_bytes(folder.path / CONSTANTS, save(own))
        return folder.constants()

    for key, value in world.on_root(stored).items() if outside else ():
        place, _, name = key.partition("/")
        if place.isdecimal():
            load_constants(architectures.templates[int(place)], {name: value})


def check_served(
    setup: Setup, folder: RunFolder, results: dict[str, Any], kept: dict[str, Scored]
) -> list[str]:
    """On rank 0. Returns any notes, and stores the fingerprints by which serving checks again."""
    run, federation, notes = StoredRun(folder.path, results), setup.data.federation, set()
    models, fingerprints = Models(run, code=setup.code), {}
    starts = np.cumsum(federation.test_sizes) - federation.test_sizes
    slots = np.flatnonzero(federation.test_sizes[federation.mine])
    kinds = setup.architectures.of_client[federation.mine[slots]]
    slots = np.concatenate([slots[np.unique(kinds, return_index=True)[1]], slots])  # one of each
    for method, found in run.methods.items():
        firsts = np.unique(np.array(found["groups"])[federation.mine[slots]], return_index=True)[1]
        for slot in slots[np.sort(firsts)[:MAX_MODELS]]:
            client, (x, y) = federation.mine[slot], federation.test.of(slot)
            seat = models.seat(run.clients[client], method)
            model, rows = models.model(method, seat.number), torch.arange(min(len(x), MAX_ROWS))
            places = torch.full_like(rows, seat.place)
            outputs = models.outputs(model, x, rows, places)
            served = models.task.records(outputs + seat.offsets, torch.from_numpy(y)[rows]).numpy()
            scored = kept[method].records[starts[client] :][: len(rows)]
            again = models.outputs(model, x, rows[:2], places)
            if not torch.allclose(again, outputs[:2], RELATIVE / 10, ABSOLUTE / 10, equal_nan=True):
                notes.add(
                    "Warning: the model's answer is random, or depends on the other examples of "
                    "its batch, so predictions will differ from those that were scored."
                )
            # The first column may be whether the likeliest class is right, which a tie decides.
            elif (np.abs(served - scored) > ABSOLUTE + RELATIVE * np.abs(scored))[:, 1:].any():
                raise InputError(
                    f"The stored model {seat.number} of {method} does not answer as the trained "
                    "one did, so the run is not finished. Keep all that the model learns or draws "
                    "at random in parameters and buffers (register_buffer), and train again."
                )
            elif run.has(CONSTANTS) and not run.pools_in_part(method):
                fingerprints[f"fingerprint/{method}/{seat.number}"] = models.fingerprint(model)
    if fingerprints and not notes:
        write_bytes(folder.path / CONSTANTS, save(folder.constants() | fingerprints))
    return sorted(notes)
