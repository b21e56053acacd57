"""A method's outputs for rows of several clients, of which training need not have seen all."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aclmpi.app.serving.served_run import ClientModel, ServedRun
from aclmpi.app.serving.spreads import client_sizes, row_spreads
from aclmpi.data.spool import Inputs

# The number in the `ClientModel` of a client that the run does not know.
NO_MODEL = -1


class RowOutputs(NamedTuple):
    """For each row, its client's outputs and the margin of its interval."""

    outputs: Tensor
    margins: np.ndarray


def compute_outputs(
    served: ServedRun,
    method: str,
    x: Inputs,
    *,
    clients: Sequence[str | None],
    client_of_row: np.ndarray,
) -> RowOutputs:
    """Return the outputs for each row of `x`, under its client's model and with its prior.

    `client_of_row` has places in `clients`, where None stands for one that training did not see.
    """
    new_client = _new_client_model(served, method) if None in clients else None
    models = []
    for name in clients:
        model = new_client if name is None else served.client_model(name, method)
        assert model
        models.append(model)

    outputs = torch.stack([model.offsets for model in models])[client_of_row]
    places = torch.tensor([model.place for model in models])[client_of_row]
    for together in _clients_by_module(models):
        rows = torch.from_numpy(np.flatnonzero(np.isin(client_of_row, together)))
        first = models[together[0]]
        if first.number == NO_MODEL:
            outputs[rows] = _shared_outputs(served, method, x, rows)
            continue
        stored = served.load_model(method, first.number)
        if first.own_weights is None:
            module = stored.for_all_clients()
        else:
            module = stored.for_joined_client(first.own_weights)
        outputs[rows] += served.inference.outputs(module, x, rows, places)
    margins = np.array([model.margin for model in models])[client_of_row]
    sizes = client_sizes(served, clients)[client_of_row]
    return RowOutputs(outputs, margins * row_spreads(served, method, x, outputs, sizes))


def _new_client_model(served: ServedRun, method: str) -> ClientModel:
    """Return what stands for the model of a client without errors, prior or weights of its own."""
    everyones_errors = served.error_histograms(method).sum(axis=0)
    no_errors = np.zeros_like(everyones_errors)
    (margin,) = served.task.margins(no_errors[None], everyones_errors)
    no_offsets = torch.zeros(served.task.width)
    return ClientModel(number=NO_MODEL, place=0, offsets=no_offsets, margin=margin)


def _clients_by_module(models: list[ClientModel]) -> list[list[int]]:
    """Return the sets of clients that one module can serve together.

    A group's clients share one, but each that joined with weights of its own needs its own.
    """
    groups = defaultdict(list)
    alone = []
    for client, model in enumerate(models):
        if model.own_weights is None:
            groups[model.number].append(client)
        else:
            alone.append([client])
    return [groups[number] for number in sorted(groups)] + alone


def _shared_outputs(served: ServedRun, method: str, x: Inputs, rows: Tensor) -> Tensor:
    """Return outputs for a client of which nothing is known: all models', by their examples."""
    run = served.run
    model_of_client = run.model_files(method)
    numbers = range(model_of_client.max() + 1)
    label_counts = [run.label_counts[model_of_client == number].sum(axis=0) for number in numbers]

    def outputs_of(number: int) -> Tensor:
        module = served.load_model(method, number).for_unknown_client()
        prior = served.label_prior(method, label_counts[number])
        return served.inference.outputs(module, x, rows) + prior

    sizes = np.maximum(np.sum(label_counts, axis=1), 1)  # a rounded or noisy size may be 0
    return served.task.mix_outputs(map(outputs_of, numbers), sizes)  # one model at a time
