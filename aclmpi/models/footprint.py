"""Whether training a model would fit in memory."""

from typing import Any

import torch
from torch import Tensor, nn

from aclmpi.config import ModelConfig
from aclmpi.memory import check_room
from aclmpi.models.inference import in_batches
from aclmpi.models.networks import Shape
from aclmpi.models.state import parameter_count

# Of a weight: the first and the trained one, its gradient twice, its momentum, and a file's.
COPIES = 6


def check_fits(model: nn.Module, config: ModelConfig, shape: Shape = (), batch: int = 0) -> None:
    """Without a `batch`, of the weights alone, which need not exist yet."""
    count, device = parameter_count(model), next(model.parameters()).device
    activations = batch * _activations(model, torch.zeros(1, *shape, device=device)) if batch else 0
    keys = "model.hidden" if config.name == "mlp" else "data.image_size, or take a smaller model"
    check_room(
        4 * (COPIES * count + activations),
        f"Training {config.name}, with {count:,} parameters,",
        f"Lower {'train.batch or ' * (activations > count)}{keys}",
        torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None,
    )


def _activations(model: nn.Module, x: Tensor) -> int:
    """The values that the layers give for one example."""
    sizes = []

    def note(_: nn.Module, __: Any, output: Any) -> None:
        sizes.append(output.numel() if isinstance(output, Tensor) else 0)

    hooks = [m.register_forward_hook(note) for m in model.modules() if not [*m.children()]]
    in_batches(model, torch.arange(2), 1, lambda _: model(torch.cat([x, x])))
    for hook in hooks:
        hook.remove()
    return sum(sizes) // 2
