"""A user's loss: `function(outputs, targets)`, with one value for each example."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from aclmpi.data.features.encoding import Encoding
from aclmpi.errors import InputError
from aclmpi.plugins import Code, blamed
from aclmpi.tasks.task import task_of

Loss = Callable[[Tensor, Tensor], Tensor]


def plugged_loss(name: str, code: Code, encoding: Encoding, device: torch.device) -> Loss:
    """It is tried at once, on made-up examples."""
    function = code.find(name)

    def losses(outputs: Tensor, targets: Tensor) -> Tensor:
        shapes = f"outputs {tuple(outputs.shape)} and targets {tuple(targets.shape)}"
        with blamed(f"The loss {name}", f"It was given {shapes}."):
            found = function(outputs, targets)
        if not isinstance(found, Tensor) or found.shape not in [(len(outputs),), (len(outputs), 1)]:
            what = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
            raise InputError(
                f"The loss {name} returned {what} for {shapes}. Return one value for each "
                "example, as reduction='none' does."
            )
        return found.flatten().float()

    width = task_of(encoding).width
    count = width + 2  # so that no broadcast passes by chance
    targets = encoding.coding.coded(
        np.ones((count, 2) if encoding.coding.task == "survival" else count)
    )
    outputs = torch.rand(count, width, generator=torch.Generator()).to(device).requires_grad_()
    if not losses(outputs, torch.from_numpy(targets).to(device)).requires_grad:
        raise InputError(f"The loss {name} has no gradient. Compute it from the outputs, in torch.")
    return losses
