"""The examples that a rank holds, on its device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.data.federation import Examples, Federation
from aclmpi.data.images import augmentation
from aclmpi.data.partitioning.folds import Held
from aclmpi.models.table import Personal
from aclmpi.privacy.vault import Vault
from aclmpi.tasks.plugged import Loss
from aclmpi.tasks.task import Task


class Resident(NamedTuple):
    x: Tensor
    y: Tensor
    slots: Tensor  # each example's client, by its place in `Federation.mine`
    first: np.ndarray  # for each client that is held, its first row

    def rows(self, clients: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The first `sizes` rows of each of `clients`."""
        offsets = self.first[clients] - (np.cumsum(sizes) - sizes)
        return np.arange(sizes.sum()) + np.repeat(offsets, sizes)


class ClientData:
    def __init__(
        self,
        federation: Federation,
        task: Task,
        device: torch.device,
        channels_last: bool,
        augment: Sequence[str] = (),
        loss: Loss | None = None,
        vault: Vault | None = None,
    ) -> None:
        self.federation, self.task, self.device = federation, task, device
        self.channels_last, self.augment = channels_last, augment
        self.vault = vault  # under privacy, where the training examples are
        self.loss = loss or task.losses  # what training minimises
        # The random numbers that a training example takes.
        self.draws = 2 * bool(federation.encoding.crop) + augmentation.DRAWS * bool(augment)
        self._upload()

    def borrow(self, clients: np.ndarray) -> None:
        held = len(self.federation.mine)
        self.federation.borrow(clients)
        if len(self.federation.mine) > held:
            del self.train, self.test  # a GPU need not have room for both
            self._upload()

    def on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def prepare(self, x: Tensor, draws: Tensor | None = None) -> Tensor:
        """With `draws`, for training."""
        corners = None if draws is None else draws[:, :2]
        x = self.federation.encoding.prepare(x, corners, self.channels_last)
        if draws is None or not self.augment:
            return x
        x = augmentation.augmented(x, self.augment, draws[:, -augmentation.DRAWS :])
        return x if self.channels_last else x.contiguous()

    def inputs(self, part: Resident, rows: Tensor, draws: Tensor | None = None) -> Tensor:
        return self.prepare(part.x.index_select(0, rows), draws)

    def outputs(
        self, model: nn.Module, part: Resident, rows: Tensor, draws: Tensor | None = None
    ) -> Tensor:
        if isinstance(model, Personal):
            return model(self.inputs(part, rows), self._clients[part.slots[rows]], draws)
        return model(self.inputs(part, rows, draws))

    def held_rows(self, clients: np.ndarray, held: Held) -> tuple[np.ndarray, np.ndarray]:
        """The training rows of `clients` in these folds, and how many each has."""
        rows = self.train.rows(clients, self.federation.sizes[clients])
        counts = self.federation.fold_counts[clients][:, list(held)].sum(1)
        return rows[np.isin(self.federation.train.folds[rows], held)], counts

    def kept(self, held: Held) -> tuple[np.ndarray, np.ndarray]:
        """The training rows with each client's that are not held first, and how many those are."""
        if held not in self._kept:
            federation = self.federation
            slots = np.repeat(np.arange(len(federation.mine)), np.diff(federation.train.starts))
            order = np.lexsort([np.isin(federation.train.folds, held), slots])
            self._kept[held] = order, federation.sizes - federation.fold_counts[:, held].sum(1)
        return self._kept[held]

    def losses(self, outputs: Tensor, rows: Tensor, label_prior: bool) -> Tensor:
        """Of each of the training examples at `rows`."""
        outputs = self._adjusted(outputs, self.train, rows, label_prior)
        return self.loss(outputs, self.train.y[rows])

    def records(self, outputs: Tensor, part: Resident, rows: Tensor, label_prior: bool) -> Tensor:
        return self.task.records(self._adjusted(outputs, part, rows, label_prior), part.y[rows])

    def _adjusted(self, outputs: Tensor, part: Resident, rows: Tensor, prior: bool) -> Tensor:
        return outputs.float() + self._offsets[part.slots[rows]] if prior else outputs.float()

    def _upload(self) -> None:
        federation = self.federation
        self.train, self.test = self._resident(federation.train), self._resident(federation.test)
        self._clients = self.on_device(federation.mine)
        self._kept: dict[Held, tuple[np.ndarray, np.ndarray]] = {}
        self._offsets = self.on_device(self.task.offsets(federation.label_counts[federation.mine]))

    def _resident(self, examples: Examples) -> Resident:
        slots = np.repeat(np.arange(len(examples.starts) - 1), np.diff(examples.starts))
        # Out of every range, so that using a client that is not held is an error.
        first = np.full(len(self.federation.names), 2**62)
        first[self.federation.mine] = examples.starts[:-1]
        x, y, places = map(self.on_device, (examples.x, examples.y, slots))
        return Resident(x, y, places, first)
