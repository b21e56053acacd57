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
BYTES_PER_TRAINED_WEIGHT = 12  # the weight, its gradient and its momentum
# Fewer models than the minimum gain nothing from batched operations.
MIN_STACK = 3
MAX_STACK = 64


@dataclass(frozen=True, kw_only=True)
class Architectures:
    """A run's architectures. Other code names one by its place in `templates`."""

    configs: list[ModelConfig]
    templates: list[nn.Module]  # one for each config, and then those of ensembles' members
    of_client: np.ndarray  # each client's architecture
    device: torch.device
    seed: int
    bf16: bool = False
    stack_all: bool = False  # `train.stack`

    @property
    def built_in(self) -> bool:
        """Whether none of the configured models is a user's."""
        return all(is_built_in(config) for config in self.configs)

    def capacity(self, architecture: int) -> int:
        """Return how many such models a rank may train at a time, for the memory they take."""
        model_bytes = BYTES_PER_TRAINED_WEIGHT * parameter_count(self.templates[architecture])
        return int(np.clip(STACK_BYTES // model_bytes, 1, MAX_STACK))

    def stack_size(self, architecture: int, *, cached_values: int = CACHED_VALUES) -> int:
        """Return how many such models should step together as batched operations, or else 1."""
        if architecture >= len(self.configs):
            return 1
        config = self.configs[architecture]
        if self.stack_all and is_built_in(config) and config.name != "lstm":
            size = self.capacity(architecture)
        elif config.name == "mlp":
            fit_the_cache = cached_values // parameter_count(self.templates[architecture])
            size = min(self.capacity(architecture), fit_the_cache)
        else:
            size = 1
        return size if size >= MIN_STACK else 1

    def steps_together(self, architecture: int, models: int) -> bool:
        """Return whether a stack of so many such models steps as batched operations."""
        return models >= MIN_STACK and self.stack_size(architecture) > 1

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context in which a forward pass has the run's precision."""
        return torch.autocast(
            self.device.type, dtype=torch.bfloat16, enabled=self.bf16, cache_enabled=False
        )

    def seed_dropout(self, *keys: int) -> None:
        """Key dropout's stream, so that a resumed run draws what an unbroken one would."""
        if self.built_in:  # which draw nothing from PyTorch's generators
            return
        seed = torch_seed(self.seed, "dropout", *keys)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
