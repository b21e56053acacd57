"""A user's divergence: a class with `summary(x, y)` and `distance(a, b)`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.plugins import Code, blamed

ADVICE = "It needs summary(x, y) -> ndarray, and distance(a, b) -> float."
# A distance may fall this far below 0 by rounding.
ROUNDING = 1e-6

# The user's code may put anything in a summary, even the rows themselves.
SUMMARIES = Label("each client's summary under a plug-in divergence", Content.PER_ROW)


def plugged_rows(
    name: str,
    code: Code,
    own: Iterable[tuple[int, np.ndarray, np.ndarray]],
    names: list[str],
    world: World,
) -> np.ndarray:
    """Return the rows of this rank's clients in the divergence `name`. Every rank must call it.

    `own` yields the number, inputs and targets of each of those clients. `names` has all clients.
    """
    culprit = f"The divergence {name}"
    with world.agreement(), blamed(culprit, ADVICE):
        plug_in = code.find(name)
        divergence = plug_in() if isinstance(plug_in, type) else plug_in
        own_summaries = {client: _summarise(divergence, x, y) for client, x, y in own}

    all_summaries: dict[int, np.ndarray] = {}
    for of_rank in world.aggregator.collect(SUMMARIES, own_summaries):
        all_summaries.update(of_rank)

    rows = np.zeros((len(own_summaries), len(names)), np.float32)
    with world.agreement(), blamed(culprit, ADVICE):
        for row, (client, ours) in zip(rows, own_summaries.items(), strict=True):
            for other in all_summaries.keys() - {client}:
                # As copies, since the user's code may change its arguments.
                row[other] = float(divergence.distance(ours.copy(), all_summaries[other].copy()))
                if not np.isfinite(row[other]) or row[other] < -ROUNDING:
                    raise InputError(
                        f"{culprit} gives {row[other]} between '{names[client]}' and "
                        f"'{names[other]}'. A distance must be finite, and 0 or more."
                    )
    return rows.clip(0)


def _summarise(divergence: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    summary = np.asarray(divergence.summary(x, y))
    if summary.dtype.kind not in "biuf":
        raise TypeError("its summary is not an array of numbers")
    return summary
