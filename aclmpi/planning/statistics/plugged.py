"""A user's divergence: a class with `summary(x, y)` and `distance(a, b)`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.plugins import Code, blamed

ADVICE = "It needs summary(x, y) -> ndarray, and distance(a, b) -> float."


def plugged_rows(
    name: str,
    code: Code,
    own: Iterable[tuple[int, np.ndarray, np.ndarray]],
    names: list[str],
    world: World,
) -> np.ndarray:
    """Collective: the rows of this rank's clients, each of which `own` has with its examples."""
    summaries: dict[int, Any] = {}
    with world.agreement(), blamed(f"The divergence {name}", ADVICE):
        found = code.find(name)
        divergence = found() if isinstance(found, type) else found
        for client, x, y in own:
            summaries[client] = np.asarray(divergence.summary(x, y))
            if summaries[client].dtype.kind not in "biuf":
                raise TypeError("its summary is not an array of numbers")
    everyones = {client: s for part in world.allgather(summaries) for client, s in part.items()}
    rows = np.zeros((len(summaries), len(names)), np.float32)
    with world.agreement(), blamed(f"The divergence {name}", ADVICE):
        for row, (client, ours) in zip(rows, summaries.items(), strict=True):
            for other in everyones.keys() - {client}:
                row[other] = float(divergence.distance(ours.copy(), everyones[other].copy()))
                if not -1e-6 <= row[other] < np.inf:
                    raise InputError(
                        f"The divergence {name} gives {row[other]} between '{names[client]}' and "
                        f"'{names[other]}'. A distance must be finite, and 0 or more."
                    )
    return rows.clip(0)
