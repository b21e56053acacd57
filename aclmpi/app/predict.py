"""Using a finished run, in one process and without MPI."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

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
from aclmpi.models.state import State
from aclmpi.models.table import Blend, Personal, narrowed
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.predictions import Predictions
from aclmpi.tasks.scores import Scores, margins
from aclmpi.tasks.task import Task, task_of


class Seat(NamedTuple):
    """A client's model."""

    number: int
    offsets: Tensor  # added to the model's outputs
    margin: float  # of its intervals
    place: int  # among the model's clients
    own: str = ""  # the client's name, if it joined with weights of its own


class Models:
    """A run's trained models, and which client has which."""

    def __init__(self, run: StoredRun) -> None:
        if not run.trained:
            raise InputError(f"{run.path} holds a plan and no models. Train with 'aclmpi run'.")
        self.run, self.encoding = run, Encoding(**run.record["encoding"])
        self.joined, self.task = run.joined(), task_of(self.encoding)
        self._numbers = {name: number for number, name in enumerate(run.clients)}
        self.errors = cache(Scores(run).errors)
        self._margins = cache(lambda method: margins(self.task, self.errors(method)))
        self._exact = {name: name for name in [*run.clients, *self.joined]}
        self._loose = {self._key(name): name for name in self._exact}

    def _key(self, name: str) -> str:
        return value_key(name, self.run.config.data.match_case)

    def find(self, client: str) -> str | None:
        """The client's name as the run spells it."""
        return self._exact.get(client) or self._loose.get(self._key(client))

    def seat(self, client: str, method: str) -> Seat:
        if (name := self.find(client)) is None:
            raise InputError(
                f"{self.run.path} has no client '{client}'. {suggest(client, self._exact)} "
                "A new client needs 'aclmpi join' first."
            )

        def offsets(counts: np.ndarray) -> Tensor:
            prior = self.run.plans[method]["label_prior"]
            return torch.from_numpy(self.task.offsets(counts) * prior)

        if not (record := self.joined.get(name)):
            groups, i = self.run.methods[method]["groups"], self._numbers[name]
            margin, place = self._margins(method)[i], groups[:i].count(groups[i])
            return Seat(groups[i], offsets(self.run.label_counts[i]), margin, place)
        if method not in record["models"]:
            raise InputError(
                f"'{name}' joined later, and has a model only under {listing(record['models'])}."
            )
        margin, own = record.get("margins", {}).get(method, 0.0), record.get("weights", {})
        prior = offsets(np.array(record["label_counts"]))
        return Seat(record["models"][method], prior, margin, 0, name if method in own else "")

    def model(self, method: str, number: int, own: str = "") -> nn.Module:
        state = self.run.model(method, number)
        if not self.run.pools_in_part(method):
            return self.network(state, number)
        if own:
            state = narrowed(state, np.zeros(1, np.int64), 0)
            for name, values in self.joined[own]["weights"][method].items():
                state[name] = torch.tensor(values).view_as(state[name])
        return Blend.of(state)

    def network(self, state: State, number: int = 0) -> nn.Module:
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

    def outputs(self, model: nn.Module, x: np.ndarray, rows: Tensor, places: Tensor) -> Tensor:
        """For those `rows` of `x`. `places` has, for all of `x`, the client among the model's."""

        def compute(part: Tensor) -> Tensor:
            return _called(model, self.inputs(x, part), places[part])

        return in_batches(model, rows, x[0].size, compute)


def _called(model: nn.Module, x: Tensor, places: Tensor) -> Tensor:
    return model(x, places) if isinstance(model, Personal) else model(x)


def predict(
    run: StoredRun, path: Path, client: str | None, method: str | None, at: Sequence[float] = ()
) -> Predictions:
    """With no `client`, each row of a table goes to the client that it names."""
    models, method = Models(run), answering(run, method)
    if len(at) and models.task.name != "survival":
        raise InputError(
            f"--at is for survival, and this run's task is {models.task.name}. Drop it."
        )
    if not all(0 <= time < math.inf for time in at):
        raise InputError("--at takes times from 0 up, in the unit of the training data's.")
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
    seats = [models.seat(name, method) for name in names]
    outputs = torch.stack([seat.offsets for seat in seats])[whose]
    places = torch.tensor([seat.place for seat in seats])[whose]
    for key in sorted({(seat.number, seat.own) for seat in seats}):
        using = np.array([(seat.number, seat.own) == key for seat in seats])
        rows = torch.from_numpy(np.flatnonzero(using[whose]))
        outputs[rows] += models.outputs(models.model(method, *key), data.x, rows, places)
    widths = np.array([seat.margin for seat in seats])[whose]
    columns = models.task.columns(outputs, widths, list(at), notes)
    spelt, classes = [models.find(name) or name for name in names], models.encoding.labels
    labels, chances = next(iter(columns.values())), outputs.softmax(1)[:, : len(classes)].numpy()
    labels = labels if classes else labels.tolist()
    clients = [spelt[i] for i in whose]
    return Predictions(labels, chances, classes, clients, data.ids, notes, columns, data.kind)


class _ClientModel(nn.Module):
    prior: Tensor

    def __init__(self, network: nn.Module, seat: Seat, task: Task) -> None:
        super().__init__()
        self.network, self.place, self.task = network, seat.place, task
        self.register_buffer("prior", seat.offsets)

    def forward(self, x: Tensor) -> Tensor:
        places = x.new_full(x.shape[:1], self.place, dtype=torch.long)
        return self.task.readout(_called(self.network, x, places) + self.prior)


def client_model(run: StoredRun, client: str, method: str | None) -> nn.Module:
    models, method = Models(run), answering(run, method)
    seat = models.seat(client, method)
    return _ClientModel(models.model(method, seat.number, seat.own), seat, models.task).eval()
