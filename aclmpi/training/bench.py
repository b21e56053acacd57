"""What every training job on a rank shares: its data on its device, and its model."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import Config, ModelConfig
from aclmpi.data.federation import Examples, Federation, log_prior
from aclmpi.models import is_built_in
from aclmpi.models.assignment import architectures, assign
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
        models: list[nn.Module],
        world: World,
        device: torch.device,
    ) -> None:
        """Collective. `models` has one for each architecture, and `kinds` each client's."""
        self.config, self.federation, self.world, self.device = config, federation, world, device
        self.models, self.kinds = [m.to(device) for m in models], assign(config, federation.names)
        self.model = self.models[0]  # the only one, for every method that shares weights
        self.built_in = all(map(is_built_in, architectures(config)))
        self.bf16 = config.train.precision == "bf16"
        self.reducer = Reducer(world, device)
        self.train, self.test = self._resident(federation.train), self._resident(federation.test)
        self.priors = self.on_device(log_prior(federation.label_counts[federation.mine]))
        self.first_row = np.zeros(len(federation.names), np.int64)
        self.first_row[federation.mine] = federation.train.starts[:-1]

    def record(self) -> dict[str, Any]:
        return self.federation.record() | {"architectures": self.kinds.tolist()}

    def architecture(self, client: int) -> ModelConfig:
        return architectures(self.config)[self.kinds[client]]

    def stackable(self, kind: int) -> bool:
        """Whether many such models train faster as one batch of matrix products."""
        return architectures(self.config)[kind].name == "mlp"

    def losses(self, logits: Tensor, rows: Tensor, label_prior: bool) -> Tensor:
        """The cross-entropy of each of the training examples at `rows`."""
        logits = logits.float()
        if label_prior:
            logits = logits + self.priors[self.train.slots[rows]]
        return nn.functional.cross_entropy(logits, self.train.y[rows], reduction="none")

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
