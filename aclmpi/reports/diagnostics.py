"""The figures by which a run's models are checked, over all clients' test examples."""

import matplotlib
import numpy as np

from aclmpi.plotting import STYLE, svg
from aclmpi.tasks.task import Task


@matplotlib.rc_context(STYLE)
def diagnostics(task: Task, methods: dict[str, np.ndarray]) -> list[tuple[str, str, bytes]]:
    """Return the name, caption and image of each of the task's figures.

    `methods` has each method's records. A figure of one method shows the first.
    """
    finite = {name: records for name, records in methods.items() if np.isfinite(records).all()}
    if not finite:
        return []
    return [(name, caption, svg(figure)) for name, caption, figure in task.diagnostics(finite)]
