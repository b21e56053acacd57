"""How much wider or narrower than its client's margin each served row's interval is."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from aclmpi.app.serving.served_run import ServedRun
from aclmpi.data.spool import Inputs
from aclmpi.methods.intervals.spread import read_spread


def row_spreads(
    served: ServedRun, method: str, x: Inputs, outputs: Tensor, sizes: np.ndarray | int
) -> np.ndarray:
    """Return the spread of each row of `x`, whose clients have these `sizes`; or else 1."""
    spread = read_spread(served.run, method)
    if spread is None:
        return np.ones(len(x))
    return spread.of_rows(x, served.task.predicted(outputs).numpy(), sizes)


def client_sizes(served: ServedRun, clients: Sequence[str | None]) -> np.ndarray:
    """Return each client's number of examples. None is one that the run does not know."""
    run = served.run
    sizes = dict(zip(run.clients, run.label_counts.sum(axis=1).tolist(), strict=True))
    sizes |= {name: sum(record["label_counts"]) for name, record in served.joined.items()}
    names = (client and served.find_client(client) for client in clients)
    return np.array([sizes.get(name or "", 0) for name in names])
