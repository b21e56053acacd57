"""A stored run's models, as `predict`, `join`, `export` and the last check of a run get them."""

import sys
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.config import ModelConfig
from aclmpi.data.features.backbone import Backbone
from aclmpi.data.features.drift import unlike_training
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.loading import read_new
from aclmpi.data.names import value_key
from aclmpi.errors import InputError, listing, suggest
from aclmpi.methods.partial.newcomers import blank
from aclmpi.models import build_model
from aclmpi.models.assignment import architectures, channels_last
from aclmpi.models.inference import in_batches
from aclmpi.models.intercepts import OWN, WithIntercepts
from aclmpi.models.state import State, load_constants, load_state
from aclmpi.models.table import Blend, Personal, narrowed
from aclmpi.plugins import Code, StoredCode
from aclmpi.seeding import stream
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.scores import Scores, margins
from aclmpi.text import printable

# In place of a client, for a model without anyone's own weights.
NOBODY = -1


class ClientModel(NamedTuple):
    """A client's model."""

    number: int
    offsets: Tensor  # added to the model's outputs
    margin: float  # of its intervals
    place: int  # among the model's clients
    own: str = ""  # the client's name, if it joined with weights of its own


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class Models:
    """A run's trained models, and which client has which. `trust` is as for `StoredCode`."""

    def __init__(self, run: StoredRun, trust: bool | None = None, code: Code | None = None) -> None:
        if not run.trained:
            raise InputError(f"{run.path} holds a plan and no models. Train with 'aclmpi run'.")
        self.run, self.encoding = run, Encoding(**run.record["encoding"])
        self.joined, self.task = run.joined(), self.encoding.task
        self.code = code or StoredCode(run.path, trust, run.record.get("script"), _tell)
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

    def seat(self, client: str, method: str) -> ClientModel:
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
            return ClientModel(groups[i], offsets(self.run.label_counts[i]), margin, place)
        if method not in record["models"]:
            raise InputError(
                f"'{name}' joined later, and has a model only under {listing(record['models'])}."
            )
        margin, own = record.get("margins", {}).get(method, 0.0), record.get("weights", {})
        prior = offsets(np.array(record["label_counts"]))
        return ClientModel(
            record["models"][method], prior, margin, 0, name if method in own else ""
        )

    def model(self, method: str, number: int, whose: str | int | None = None) -> nn.Module:
        """With the own weights of all its clients; or only of the one at a place, or of the one
        who joined under a name."""
        state = self.run.model(method, number)
        if not self.run.pools_in_part(method):
            if (own := state.pop(OWN, None)) is not None:
                state = {name.removeprefix("network."): value for name, value in state.items()}
            model = self.network(state, self._kind(method, number))
            self._check_unchanged(model, method, number)
            if own is None or whose == NOBODY:
                return model
            return WithIntercepts(model, own if whose is None else own[[int(whose)]]).eval()
        if whose == NOBODY:
            return blank(state)
        if whose is not None:
            state = narrowed(state, np.array([0 if isinstance(whose, str) else whose]), 0)
        if isinstance(whose, str):
            for name, values in self.joined[whose]["weights"][method].items():
                state[name] = torch.tensor(values).view_as(state[name])
        return Blend.of(state)

    def network(self, state: State, place: int = 0) -> nn.Module:
        config, shape = architectures(self.run.config)[place], self.encoding.input_shape
        # Before constants were stored, a model was trained on its outputs as they came.
        rule, seed = self.task.output_rule if self._constants else None, self.run.config.seed
        text, width = self.encoding.text, self.task.width
        model = build_model(config, shape, width, seed, False, text, rule, self.code)
        try:
            load_state(model, state)
        except RuntimeError:
            raise InputError(
                f"The stored weights do not fit {config.name} as it is now. Use the version of "
                "that model that the run was trained with."
            ) from None
        own = {
            k.partition("/")[2]: v for k, v in self._constants.items() if k.startswith(f"{place}/")
        }
        load_constants(model, own)
        return model.eval()

    def fingerprint(self, model: nn.Module) -> Tensor:
        """Its outputs for two made-up examples."""
        x = stream(0, "fingerprint").random((2, *self.encoding.input_shape), np.float32)
        model = model.network if isinstance(model, WithIntercepts) else model
        with torch.no_grad():
            return model(torch.from_numpy(x)).float().nan_to_num().contiguous()

    @cached_property
    def _constants(self) -> State:
        return self.run.constants()

    def _check_unchanged(self, model: nn.Module, method: str, number: int) -> None:
        was = self._constants.get(f"fingerprint/{method}/{number}")
        if was is not None and not torch.allclose(self.fingerprint(model), was, 1e-2, 1e-3):
            raise InputError(
                f"Model {number} of {method} no longer answers as it did when it was scored: its "
                "code has changed, or it draws random numbers that it keeps in no tensor. Use the "
                "code that the run was trained with, or train again."
            )

    @cached_property
    def backbone(self) -> Backbone | None:
        stored = self.encoding.reader.get("backbone")
        return stored and Backbone.of_run(stored)

    def architecture(self, method: str, client: str) -> ModelConfig:
        return architectures(self.run.config)[self._kind(method, self.seat(client, method).number)]

    def _kind(self, method: str, number: int) -> int:
        """A model's place among the architectures, which is that of its clients."""
        return self.run.record["architectures"][self.run.methods[method]["groups"].index(number)]

    def shared_outputs(self, method: str, x: np.ndarray, rows: Tensor) -> Tensor:
        """For a client of which nothing is known: the mean of all models, by their examples."""
        groups, counts = np.array(self.run.methods[method]["groups"]), self.run.label_counts
        counts_by_model = [counts[groups == number].sum(0) for number in range(groups.max() + 1)]

        def outputs_of(number: int) -> Tensor:
            model = self.model(method, number, NOBODY)
            outputs = self.outputs(model, x, rows, torch.zeros(len(x), dtype=torch.long))
            prior = self.task.offsets(counts_by_model[number])
            return outputs + torch.from_numpy(prior * self.run.plans[method]["label_prior"])

        sizes = np.sum(counts_by_model, 1)
        return self.task.mix_outputs(map(outputs_of, range(len(sizes))), sizes)

    def read(self, path: Path, labelled: bool) -> NewData:
        data = read_new(path, self.run.config.data, self.encoding, labelled, self.backbone)
        warnings = unlike_training(data.x, self.encoding, self.run.record.get("usual", {}))
        return data._replace(notes=[*data.notes, *warnings])

    def inputs(self, x: np.ndarray, rows: Tensor) -> Tensor:
        return self.encoding.prepare(
            torch.from_numpy(x[rows.numpy()]), None, channels_last(self.run.config)
        )

    def outputs(self, model: nn.Module, x: np.ndarray, rows: Tensor, places: Tensor) -> Tensor:
        """For those `rows` of `x`. `places` has, for all of `x`, the client among the model's."""

        def compute(part: Tensor) -> Tensor:
            return called(model, self.inputs(x, part), places[part])

        return in_batches(model, rows, x[0].size, compute)


def called(model: nn.Module, x: Tensor, places: Tensor) -> Tensor:
    return model(x, places) if isinstance(model, Personal) else model(x)
