"""Using a finished run, in one process and without MPI."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.app.serving.models import NOBODY, ClientModel, Models, called
from aclmpi.errors import InputError, listing
from aclmpi.methods.registry import answering
from aclmpi.tasks.predictions import Predictions
from aclmpi.tasks.task import Task


def predict(
    models: Models,
    path: Path,
    client: str | None,
    method: str | None,
    at: Sequence[float] = (),
    strangers: bool = False,
) -> Predictions:
    """With no `client`, each row of a table goes to the client that it names. `strangers`
    lets that be one that the run does not know."""
    run, method = models.run, answering(models.run, method)
    models.task.check_times(at)
    if client is not None:
        models.seat(client, method)
    data = models.read(path, labelled=False)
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
    nobody = ClientModel(NOBODY, torch.zeros(models.task.width), math.nan, 0)
    unknown = [name for name in names if strangers and not models.find(name)]
    seats = [nobody if name in unknown else models.seat(name, method) for name in names]
    if unknown:
        notes.append(
            f"Warning: training did not see client {listing(unknown)}, which gets the shared model."
        )
    outputs = torch.stack([seat.offsets for seat in seats])[whose]
    places = torch.tensor([seat.place for seat in seats])[whose]
    for key in sorted({(seat.number, seat.own) for seat in seats}):
        using = np.array([(seat.number, seat.own) == key for seat in seats])
        rows = torch.from_numpy(np.flatnonzero(using[whose]))
        if key[0] == NOBODY:
            outputs[rows] = models.shared_outputs(method, data.x, rows)
        else:
            model = models.model(method, key[0], key[1] or None)
            outputs[rows] += models.outputs(model, data.x, rows, places)
    widths = np.array([seat.margin for seat in seats])[whose]
    columns = models.task.columns(outputs, widths, list(at), notes)
    spelt, classes = [models.find(name) or name for name in names], models.encoding.labels
    labels, chances = next(iter(columns.values())), models.task.probabilities(outputs)
    labels = labels.tolist() if isinstance(labels, np.ndarray) else labels
    clients = [spelt[i] for i in whose]
    return Predictions(labels, chances, classes, clients, data.ids, notes, columns, data.kind)


class ClientModule(nn.Module):
    prior: Tensor

    def __init__(self, network: nn.Module, seat: ClientModel, task: Task) -> None:
        super().__init__()
        self.network, self.task = network, task
        self.register_buffer("prior", seat.offsets)

    def forward(self, x: Tensor) -> Tensor:
        return self.task.readout(self.outputs(x))

    def outputs(self, x: Tensor) -> Tensor:
        return called(self.network, x, x.new_zeros(x.shape[:1], dtype=torch.long)) + self.prior


def client_model(models: Models, client: str, method: str | None) -> ClientModule:
    method = answering(models.run, method)
    seat = models.seat(client, method)
    model = models.model(method, seat.number, seat.own or seat.place)
    return ClientModule(model, seat, models.task).eval()
