"""Using a finished run, in one process and without MPI."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.data import read_new
from aclmpi.data.encoding import Encoding
from aclmpi.data.names import value_key
from aclmpi.errors import InputError, listing, suggest
from aclmpi.methods.registry import answering
from aclmpi.models import build_model
from aclmpi.models.assignment import architectures, channels_last
from aclmpi.models.inference import in_batches
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.predictions import Predictions
from aclmpi.tasks.task import task_of


class Models:
    """A run's trained models, and which client has which."""

    def __init__(self, run: StoredRun) -> None:
        if not run.trained:
            raise InputError(f"{run.path} holds a plan and no models. Train with 'aclmpi run'.")
        self.run, self.encoding = run, Encoding(**run.record["encoding"])
        self.joined, self.task = run.joined(), task_of(self.encoding)
        self._numbers = {name: number for number, name in enumerate(run.clients)}
        self._exact = {name: name for name in [*run.clients, *self.joined]}
        self._loose = {self._key(name): name for name in self._exact}

    def _key(self, name: str) -> str:
        return value_key(name, self.run.config.data.match_case)

    def find(self, client: str) -> str | None:
        """The client's name as the run spells it."""
        return self._exact.get(client) or self._loose.get(self._key(client))

    def seat(self, client: str, method: str) -> tuple[int, Tensor]:
        """The number of the client's model, and what is added to that model's logits."""
        if (name := self.find(client)) is None:
            raise InputError(
                f"{self.run.path} has no client '{client}'. {suggest(client, self._exact)} "
                "A new client needs 'aclmpi join' first."
            )
        if name in self.joined:
            placed, counts = (
                self.joined[name]["models"],
                np.array(self.joined[name]["label_counts"]),
            )
            if method not in placed:
                raise InputError(
                    f"'{name}' joined later, and has a model only under {listing(placed)}."
                )
            number = placed[method]
        else:
            number = self.run.methods[method]["groups"][self._numbers[name]]
            counts = self.run.label_counts[self._numbers[name]]
        return number, torch.from_numpy(
            self.task.offsets(counts) * self.run.plans[method]["label_prior"]
        )

    def network(self, state: dict[str, Tensor], number: int = 0) -> nn.Module:
        """Where architectures are mixed, every client has a model, which bears its `number`."""
        place = self.run.record["architectures"][number]
        config, shape = architectures(self.run.config)[place], self.encoding.input_shape
        model = build_model(config, shape, self.task.width, fetch=False, text=self.encoding.text)
        try:
            model.load_state_dict(state)
        except RuntimeError:
            raise InputError(
                f"The stored weights do not fit {config.name} as it is now. Use the version of "
                "that model that the run was trained with."
            ) from None
        return model.eval()

    def inputs(self, x: np.ndarray, rows: Tensor) -> Tensor:
        return self.encoding.prepare(
            torch.from_numpy(x[rows.numpy()]), None, channels_last(self.run.config)
        )


def predict(
    run: StoredRun, path: Path, client: str | None, method: str | None
) -> tuple[Predictions, tuple[list[str], Iterator[list[object]]]]:
    """With no `client`, each row of a table goes to the client that it names. Also returns
    the header and the rows of a CSV file."""
    models, method = Models(run), answering(run, method)
    if client is not None:
        models.seat(client, method)
    data = read_new(path, run.config.data, models.encoding, labelled=False)
    notes = list(data.notes)
    if client is None and data.clients is None:
        raise InputError(
            f"Say whose model to use with --client, one of: {listing(run.clients, 10)}."
        )
    named = [] if data.clients is None else data.clients.tolist()
    if client is not None:
        if others := sorted(n for n in set(named) if models.find(n) != models.find(client)):
            notes.append(f"The rows of {listing(others)} also get the model of '{client}'.")
        named = [client] * len(data.x)

    names, whose = np.unique(np.array(named, object), return_inverse=True)
    numbers, priors = zip(*(models.seat(name, method) for name in names), strict=True)
    logits = torch.stack(priors)[whose]
    for number in sorted(set(numbers)):
        rows = torch.from_numpy(np.flatnonzero(np.array(numbers)[whose] == number))
        logits[rows] += _logits(
            models, models.network(run.model(method, number), number), data.x, rows
        )
    spelt = [models.find(name) or name for name in names]
    found = models.task.predictions(logits, [spelt[i] for i in whose], data, notes)
    header, cells = models.task.columns(found)
    lines = ([*first, *rest] for *first, rest in zip(found.ids, found.clients, cells, strict=True))
    return found, ([data.kind, "client", *header], lines)


def _logits(models: Models, network: nn.Module, x: np.ndarray, rows: Tensor) -> Tensor:
    return in_batches(network, rows, x[0].size, lambda part: network(models.inputs(x, part)))


class _WithPrior(nn.Module):
    prior: Tensor

    def __init__(self, network: nn.Module, prior: Tensor) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("prior", prior)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x) + self.prior


def client_model(run: StoredRun, client: str, method: str | None) -> nn.Module:
    models, method = Models(run), answering(run, method)
    number, prior = models.seat(client, method)
    return _WithPrior(models.network(run.model(method, number), number), prior).eval()
