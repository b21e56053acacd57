"""Running a model over many examples, without training it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

# Input values in a batch. A CPU is fastest within its cache, and a GPU idles on so little.
BATCH_VALUES = {"cpu": 2**17, "cuda": 2**22}


def in_batches(
    model: nn.Module, rows: Tensor, values_each: int, compute: Callable[[Tensor], Tensor]
) -> Tensor:
    """`compute` over slices of `rows`, with the model in evaluation mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    length = max(8, BATCH_VALUES[rows.device.type] // values_each)
    with torch.no_grad():
        parts = [compute(part) for part in rows.split(length)]
    for module, training in modes.items():
        module.training = training
    return torch.cat(parts)
