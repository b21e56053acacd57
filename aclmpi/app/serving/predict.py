"""`aclmpi predict`: a finished run's answers for new examples, in one process and without MPI."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from aclmpi.app.serving.served_run import ClientModel, ServedRun
from aclmpi.data.features.encoding import NewData
from aclmpi.errors import InputError, listing
from aclmpi.methods.registry import answering
from aclmpi.tasks.predictions import Predictions

# The number in the `ClientModel` of a client that the run does not know.
NO_MODEL = -1
# Whose examples they are, if nobody says and the run has one model for all.
ANY_CLIENT = "all clients"


def predict(
    served: ServedRun,
    path: Path,
    *,
    client: str | None,
    method: str | None,
    at: Sequence[float] = (),
    allow_unknown_clients: bool = False,
) -> Predictions:
    """Return the predictions for the examples at `path`.

    Without a `client`, each row of a table goes to the client that it names. With
    `allow_unknown_clients`, that may be one which the run does not know. `at` has the times of a
    survival curve.
    """
    task = served.task
    method = answering(served.run, method)
    task.check_times(at)
    if client is not None:
        served.client_model(client, method)  # refuses a wrong name before a large file is read
    examples = served.read_examples(path, labelled=False)
    notes = list(examples.notes)

    name_of_row = _name_each_row(served, examples, client, notes)
    names, client_of_row = np.unique(np.array(name_of_row, object), return_inverse=True)
    models = _client_models(served, names, method, notes, allow_unknown=allow_unknown_clients)
    outputs = _outputs(served, method, examples.x, models, client_of_row)

    margins = np.array([model.margin for model in models])[client_of_row]
    columns = task.columns(outputs, margins, list(at), notes)
    answers = next(iter(columns.values()))
    spellings = [served.find_client(name) or name for name in names]
    return Predictions(
        labels=answers.tolist() if isinstance(answers, np.ndarray) else answers,
        probabilities=task.probabilities(outputs),
        classes=served.encoding.labels,
        clients=[spellings[number] for number in client_of_row],
        ids=examples.ids,
        notes=notes,
        columns=columns,
        id_kind=examples.kind,
    )


def _name_each_row(
    served: ServedRun, examples: NewData, client: str | None, notes: list[str]
) -> list[str]:
    """Return whose model each example gets. Add a note if `client` overrules the rows' own."""
    if client is None:
        if examples.clients is None and served.run.config.anonymous:
            return [ANY_CLIENT] * len(examples.x)
        if examples.clients is None:
            choices = listing(served.run.clients, 10)
            raise InputError(f"Say whose model to use with --client, one of: {choices}.")
        return examples.clients.tolist()

    if examples.clients is not None:
        chosen = served.find_client(client)
        named = set(examples.clients.tolist())
        others = sorted(name for name in named if served.find_client(name) != chosen)
        if others:
            notes.append(f"The rows of {listing(others)} also get the model of '{client}'.")
    return [client] * len(examples.x)


def _client_models(
    served: ServedRun, names: np.ndarray, method: str, notes: list[str], *, allow_unknown: bool
) -> list[ClientModel]:
    """Return the model of each of these clients, and add a note on any unknown ones."""
    no_offsets = torch.zeros(served.task.width)
    knows_names = not served.run.config.anonymous
    models = []
    unknown = []
    for name in names:
        if allow_unknown and knows_names and not served.find_client(name):
            unknown.append(name)
            models.append(
                ClientModel(number=NO_MODEL, place=0, offsets=no_offsets, margin=math.nan)
            )
        else:
            models.append(served.client_model(name, method))
    if unknown:
        notes.append(
            f"Warning: training did not see client {listing(unknown)}, which gets the shared model."
        )
    return models


def _outputs(
    served: ServedRun,
    method: str,
    x: np.ndarray,
    models: list[ClientModel],
    client_of_row: np.ndarray,
) -> Tensor:
    """Return the outputs of each row of `x` under its client's model, with that client's prior."""
    outputs = torch.stack([model.offsets for model in models])[client_of_row]
    places = torch.tensor([model.place for model in models])[client_of_row]
    for clients in _clients_by_module(models):
        rows = torch.from_numpy(np.flatnonzero(np.isin(client_of_row, clients)))
        first = models[clients[0]]
        if first.number == NO_MODEL:
            outputs[rows] = _mixture_outputs(served, method, x, rows)
            continue
        model = served.load_model(method, first.number)
        if first.own_weights is None:
            module = model.for_all_clients()
        else:
            module = model.for_joined_client(first.own_weights)
        outputs[rows] += served.inference.outputs(module, x, rows, places)
    return outputs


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


def _mixture_outputs(served: ServedRun, method: str, x: np.ndarray, rows: Tensor) -> Tensor:
    """Return outputs for a client of which nothing is known: all models', by their examples."""
    run = served.run
    model_of_client = np.array(run.methods[method]["groups"])
    numbers = range(model_of_client.max() + 1)
    label_counts = [run.label_counts[model_of_client == number].sum(axis=0) for number in numbers]

    def outputs_of(number: int) -> Tensor:
        module = served.load_model(method, number).for_unknown_client()
        prior = served.label_prior(method, label_counts[number])
        return served.inference.outputs(module, x, rows) + prior

    sizes = np.maximum(np.sum(label_counts, axis=1), 1)  # a rounded or noisy size may be 0
    return served.task.mix_outputs(map(outputs_of, numbers), sizes)  # one model at a time
