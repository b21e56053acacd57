"""What every training job on a rank shares: its data on its device, and its model."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import Config
from aclmpi.data.federation import Examples, Federation, log_prior
from aclmpi.models import is_built_in
from aclmpi.parallel.reducer import Reducer
from aclmpi.parallel.world import World
from aclmpi.seeding import torch_seed


class Resident(NamedTuple):
    """Examples on the device. `slots` has each one's client, by its place on this rank."""

    x: Tensor
    y: Tensor
    slots: Tensor


class Bench:
    def __init__(
        self,
        config: Config,
        federation: Federation,
        model: nn.Module,
        world: World,
        device: torch.device,
    ) -> None:
        """Collective."""
        self.config, self.federation, self.world, self.device = config, federation, world, device
        self.model = model.to(device)
        self.built_in = is_built_in(config.model)
        self.bf16 = config.train.precision == "bf16"
        self.reducer = Reducer(world, device)
        self.train, self.test = self._resident(federation.train), self._resident(federation.test)
        self.priors = self.on_device(log_prior(federation.label_counts[federation.mine]))
        self.first_row = np.zeros(len(federation.names), np.int64)
        self.first_row[federation.mine] = federation.train.starts[:-1]

    def on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def inputs(self, data: Resident, rows: Tensor, corners: Tensor | None = None) -> Tensor:
        x = self.federation.encoding.prepare(data.x.index_select(0, rows), corners)
        # Built-in networks are faster with channels last; a user's may call `view`.
        return x if self.built_in else x.contiguous()

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def seed_noise(self, *keys: int) -> None:
        """Key dropout's stream, so that a resumed run draws what an unbroken one would."""
        if not self.built_in:
            seed = torch_seed(self.config.seed, "dropout", *keys)
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed(seed)

    def _resident(self, examples: Examples) -> Resident:
        slots = np.repeat(np.arange(len(examples.starts) - 1), np.diff(examples.starts))
        return Resident(*map(self.on_device, (examples.x, examples.y, slots)))
