"""The untrained networks of a run, and how a pass through them is made."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from aclmpi.config import ModelConfig
from aclmpi.models import is_built_in
from aclmpi.models.state import parameter_count
from aclmpi.seeding import torch_seed

# Small MLPs gain by stepping together for as long as their parameters fit a processor's cache.
CACHED_VALUES = 2**22
STACK_BYTES = 2**29
MAX_STACK = 64


@dataclass(frozen=True)
class Architectures:
    configs: list[ModelConfig]
    templates: list[nn.Module]  # one for each of those, and then those of ensembles' members
    of_client: np.ndarray  # each client's place in those lists
    device: torch.device
    seed: int
    bf16: bool = False
    stack_all: bool = False  # `train.stack`

    @property
    def built_in(self) -> bool:
        return all(map(is_built_in, self.configs))

    def capacity(self, architecture: int) -> int:
        """How many such models a rank may hold at a time, with gradients and momenta."""
        fitting = STACK_BYTES // (12 * parameter_count(self.templates[architecture]))
        return int(np.clip(fitting, 1, MAX_STACK))

    def stack_size(self, architecture: int, cached: int = CACHED_VALUES) -> int:
        """How many such models should step together, as batched operations; or else 1."""
        if architecture >= len(self.configs):
            return 1
        config, count = self.configs[architecture], self.capacity(architecture)
        if not (self.stack_all and is_built_in(config) and config.name != "lstm"):
            fitting = cached // parameter_count(self.templates[architecture])
            count = min(count, fitting) if config.name == "mlp" else 1
        return count if count > 2 else 1

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def seed_noise(self, *keys: int) -> None:
        """Key dropout's stream, so that a resumed run draws what an unbroken one would."""
        if not self.built_in:
            seed = torch_seed(self.seed, "dropout", *keys)
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed(seed)
