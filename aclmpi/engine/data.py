"""The examples that a rank holds, on its device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.data.federation import Examples, Federation
from aclmpi.data.images.augmentation import Augmentation
from aclmpi.data.partitioning.folds import Held
from aclmpi.data.spool import SpooledInputs
from aclmpi.engine.inputs import InputRows, open_inputs
from aclmpi.models.personal import InputOptions, Personal, input_options
from aclmpi.privacy.vault import Vault
from aclmpi.tasks.plugged import Loss
from aclmpi.tasks.task import Task

# The random numbers that place an example's crop. They come first among its draws.
CROP_DRAWS = 2
# The first row of a client that is not held. It is out of every range, so using it is an error.
NOT_HELD = 2**62


@dataclass(frozen=True, kw_only=True)
class DeviceExamples:
    """The training or the test examples of a rank's clients, client after client."""

    x: InputRows  # as stored, and not yet prepared for a model
    values_each: int  # in one example's input
    y: Tensor
    slots: Tensor  # each example's client, by its place in `Federation.mine`
    first: np.ndarray  # for each of the run's clients, its first row

    def ranges(self, clients: Sequence[int], sizes: np.ndarray) -> list[range]:
        """Return the rows of each of `clients`. `sizes` has those of all the run's clients."""
        return [range(self.first[client], self.first[client] + sizes[client]) for client in clients]

    def rows(self, clients: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the first `sizes` rows of each of `clients`, in one array."""
        starts_in_result = np.cumsum(sizes) - sizes
        shifts = self.first[clients] - starts_in_result
        return np.arange(sizes.sum()) + np.repeat(shifts, sizes)


@dataclass(frozen=True, kw_only=True)
class UsableRows:
    """The training rows that are left when some folds are held out."""

    order: np.ndarray  # all of a rank's rows, reordered so that each client's usable ones are first
    counts: np.ndarray  # of each of the run's clients


class ClientData:
    """A rank's examples, with the steps that lead from a row to an input, a loss and a record."""

    def __init__(
        self,
        federation: Federation,
        task: Task,
        device: torch.device,
        *,
        channels_last: bool,
        augment: Augmentation | None = None,
        loss: Loss | None = None,
        vault: Vault | None = None,
    ) -> None:
        self.federation = federation
        self.task = task
        self.device = device
        self.channels_last = channels_last
        self.augment = augment
        self.loss = loss or task.losses  # what training minimises
        self.vault = vault  # under privacy, where the training examples are
        self.draws = 0  # the random numbers that preparing a training example takes
        if federation.encoding.crop:
            self.draws += CROP_DRAWS
        if augment:
            self.draws += augment.draws
        self._upload()

    @property
    def is_spooled(self) -> bool:
        """Whether the training inputs are read as they are needed."""
        return isinstance(self.federation.train.x, SpooledInputs)

    def with_federation(self, federation: Federation) -> "ClientData":
        """Return the data of other clients, which are prepared and trained on as these are."""
        return ClientData(
            federation,
            self.task,
            self.device,
            channels_last=self.channels_last,
            augment=self.augment,
            loss=self.loss,
            vault=self.vault,
        )

    def borrow(self, clients: np.ndarray) -> None:
        """Read those of `clients` that this rank does not hold yet. Row numbers then change."""
        held_before = len(self.federation.mine)
        self.federation.borrow(clients)
        if len(self.federation.mine) > held_before:
            del self.train, self.test  # a GPU need not have room for both
            self._upload()

    def on_device(self, array: np.ndarray) -> Tensor:
        """Return an array as a tensor on the device. On a CPU they share their memory."""
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def prepare(
        self, x: Tensor, draws: Tensor | None = None, **options: Unpack[InputOptions]
    ) -> Tensor:
        """Return stored inputs as a model takes them. With `draws`, they vary as for training."""
        corners = None if draws is None else draws[:, :CROP_DRAWS]
        x = self.federation.encoding.prepare(
            x, corners, channels_last=self.channels_last, **options
        )
        if draws is None or not self.augment:
            return x
        x = self.augment(x, draws[:, -self.augment.draws :])
        return x if self.channels_last else x.contiguous()

    def encode_targets(self, y: Tensor) -> Tensor:
        """Return the vault's targets, which are as they were read, as the loss takes them."""
        return self.on_device(self.task.encode(y.cpu().numpy()))

    def inputs(
        self,
        part: DeviceExamples,
        rows: Tensor,
        draws: Tensor | None = None,
        **options: Unpack[InputOptions],
    ) -> Tensor:
        """Return the prepared inputs of some rows of `train` or `test`, and perhaps their codes."""
        return self.prepare(part.x.take(rows), draws, **options)

    def outputs(
        self, model: nn.Module, part: DeviceExamples, rows: Tensor, draws: Tensor | None = None
    ) -> Tensor:
        """Return a model's outputs for some rows. A `Personal` one is told whose they are."""
        if isinstance(model, Personal):
            clients = self._clients[part.slots[rows]]
            return model(self.inputs(part, rows, **input_options(model)), clients, draws)
        return model(self.inputs(part, rows, draws))

    def losses(self, outputs: Tensor, rows: Tensor, label_prior: bool) -> Tensor:
        """Return the training loss of each of the training examples at `rows`."""
        outputs = outputs.float()
        if label_prior:
            outputs = outputs + self._offsets[self.train.slots[rows]]
        return self.loss(outputs, self.train.y[rows])

    def records(
        self, outputs: Tensor, part: DeviceExamples, rows: Tensor, label_prior: bool
    ) -> Tensor:
        """Return the task's record of each example at `rows`, from which all metrics follow."""
        outputs = outputs.float()
        if label_prior:
            outputs = outputs + self._offsets[part.slots[rows]]
        return self.task.records(outputs, part.y[rows])

    def prior_offsets(self, client: int) -> Tensor:
        """Return what the label prior adds to the outputs for a client that this rank holds."""
        return self._offsets[self.train.slots[self.train.first[client]]]

    def held_counts(self, held: Held) -> np.ndarray:
        """Return the number of training examples that each client has in some folds."""
        return self.federation.fold_counts[:, list(held)].sum(1)

    def held_rows(self, clients: np.ndarray, held: Held) -> np.ndarray:
        """Return the training rows that `clients` have in some folds."""
        rows = self.train.rows(clients, self.federation.sizes[clients])
        return rows[self.is_held(rows, held)]

    def is_held(self, rows: np.ndarray, held: Held) -> np.ndarray:
        """Return, for each of some training rows, whether it is in one of these folds."""
        return np.isin(self.federation.train.folds[rows], held)

    def usable_rows(self, held: Held) -> UsableRows:
        """Return the training rows that are in none of these folds."""
        if held not in self._usable:
            train = self.federation.train
            order = np.lexsort([np.isin(train.folds, held), _slots(train)])
            counts = self.federation.sizes - self.held_counts(held)
            self._usable[held] = UsableRows(order=order, counts=counts)
        return self._usable[held]

    def _upload(self) -> None:
        federation = self.federation
        self.train = self._upload_examples(federation.train)
        self.test = self._upload_examples(federation.test)
        self._clients = self.on_device(federation.mine)
        self._offsets = self.on_device(self.task.offsets(federation.prior_counts[federation.mine]))
        self._usable: dict[Held, UsableRows] = {}

    def _upload_examples(self, examples: Examples) -> DeviceExamples:
        first = np.full(len(self.federation.names), NOT_HELD)
        first[self.federation.mine] = examples.starts[:-1]
        return DeviceExamples(
            x=open_inputs(examples.x, self.device, held_bytes=self.federation.held_bytes),
            values_each=math.prod(examples.x.shape[1:]),
            y=self.on_device(examples.y),
            slots=self.on_device(_slots(examples)),
            first=first,
        )


def _slots(examples: Examples) -> np.ndarray:
    """Return each example's client, by its place among those that the rank holds."""
    sizes = np.diff(examples.starts)
    return np.repeat(np.arange(len(sizes)), sizes)
