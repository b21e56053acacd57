"""A user's loss: `function(outputs, targets)`, with one value for each example."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from aclmpi.errors import InputError
from aclmpi.plugins import Code, blamed
from aclmpi.tasks.task import Task

Loss = Callable[[Tensor, Tensor], Tensor]


def plugged_loss(name: str, code: Code, task: Task, device: torch.device) -> Loss:
    """Return the user's loss with checks around it, after trying it on made-up examples."""
    function = code.find(name)

    def losses(outputs: Tensor, targets: Tensor) -> Tensor:
        shapes = f"outputs {tuple(outputs.shape)} and targets {tuple(targets.shape)}"
        with blamed(f"The loss {name}", f"It was given {shapes}."):
            result = function(outputs, targets)
        is_tensor = isinstance(result, Tensor)
        if not is_tensor or result.shape not in [(len(outputs),), (len(outputs), 1)]:
            returned = tuple(result.shape) if is_tensor else type(result).__name__
            raise InputError(
                f"The loss {name} returned {returned} for {shapes}. Return one value for each "
                "example, as reduction='none' does."
            )
        return result.flatten().float()

    count = task.width + 2  # unlike any other length, so that no broadcast passes by chance
    targets = torch.from_numpy(task.encode(np.ones((count, *task.target_shape()))))
    outputs = torch.rand(count, task.width, generator=torch.Generator())
    if not losses(outputs.to(device).requires_grad_(), targets.to(device)).requires_grad:
        raise InputError(f"The loss {name} has no gradient. Compute it from the outputs, in torch.")
    return losses
