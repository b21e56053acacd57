"""Handing a run's stored models to the ranks that hold their clients, to be scored there.

Only rank 0 need see the run folder. A resumed run can therefore score models that an earlier
attempt trained, with nothing of any test example in its checkpoints.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.app.running.preparation import Setup
from aclmpi.app.serving.group_models import PartlyPooledModel
from aclmpi.app.serving.inference import Inference, call_model
from aclmpi.data.spool import Inputs
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.models.alone import OwnRegressions
from aclmpi.models.assignment import channels_last
from aclmpi.models.inference import in_batches
from aclmpi.models.intercepts import OWN, WithIntercepts
from aclmpi.models.personal import input_options
from aclmpi.models.scopes import load_sent_state
from aclmpi.models.state import State
from aclmpi.storage.folder import RunFolder

MODELS_TO_SCORE = Label("trained models, for their clients to score", Content.MODEL)

# Rank 0 reads and sends so many models at a time, which bounds its memory.
MODELS_AT_ONCE = 16


@dataclass(frozen=True, kw_only=True)
class TrainedMethod:
    """What every rank must know of a finished method in order to use its models."""

    name: str
    groups: np.ndarray  # the file that has each client's model
    label_prior: bool
    pools_in_part: bool

    def batches(self) -> Iterator[range]:
        """Yield the numbers of the method's models, in the sets that are handed out together."""
        count = int(self.groups.max()) + 1
        for first in range(0, count, MODELS_AT_ONCE):
            yield range(first, min(first + MODELS_AT_ONCE, count))


def hand_out(
    method: TrainedMethod, numbers: range, setup: Setup, folder: RunFolder
) -> dict[int, State]:
    """Return, of the stored models with these `numbers`, those that this rank's clients use.

    Every rank must call it.
    """
    world = setup.everyone.world
    parcels: list[dict[int, State]] = [{} for _ in range(world.size)]
    with world.agreement():
        if world.is_root:
            for number in numbers:
                state = folder.model(method.name, number)
                for rank in _ranks_using(method, number, setup):
                    parcels[rank][number] = state
    from_root, *_ = world.aggregator.exchange(MODELS_TO_SCORE, parcels)
    return from_root


def _ranks_using(method: TrainedMethod, number: int, setup: Setup) -> list[int]:
    if setup.config.anonymous:  # whose one nominal client stands for those of all ranks
        return list(range(setup.everyone.world.size))
    return np.unique(setup.data.federation.owners[method.groups == number]).tolist()


class HandedModel:
    """One of a method's stored models on this rank's device, ready to answer for its clients."""

    def __init__(self, method: TrainedMethod, number: int, state: State, setup: Setup) -> None:
        self.number = number
        self.clients = np.flatnonzero(method.groups == number)
        self._label_prior = method.label_prior
        self._data = setup.data
        encoding = setup.data.federation.encoding
        self._inference = Inference(encoding=encoding, channels_last=channels_last(setup.config))

        module: nn.Module
        if method.pools_in_part:
            module = PartlyPooledModel(state, self._inference).for_all_clients()
        elif OwnRegressions.recognises(state):
            module = OwnRegressions.from_state(state)
        else:
            architecture = setup.architectures.of_client[self.clients[0]]
            module = _with_state(setup.architectures.templates[architecture], state)
        self._module = module.to(setup.data.device).eval()

    def outputs(self, client: int, x: Inputs) -> Tensor:
        """Return the outputs for some of a client's examples as stored, with its label prior."""
        device = self._data.device
        place = int(np.searchsorted(self.clients, client))

        def batch_outputs(rows: Tensor) -> Tensor:
            stored = self._data.on_device(np.asarray(x[rows.cpu().numpy()]))
            inputs = self._inference.prepare(stored, **input_options(self._module))
            return call_model(self._module, inputs, torch.full_like(rows, place)).float()

        rows = torch.arange(len(x), device=device)
        outputs = in_batches(self._module, rows, math.prod(x.shape[1:]), batch_outputs)
        if not self._label_prior:
            return outputs
        offsets = self._data.task.offsets(self._data.federation.prior_counts[client])
        return outputs + torch.from_numpy(offsets).to(device)


class HandedMethod:
    """All of a method's models that this rank's clients use. It builds one of them at a time."""

    def __init__(self, method: TrainedMethod, setup: Setup) -> None:
        self._method = method
        self._setup = setup
        self._states: dict[int, State] = {}
        self._built: HandedModel | None = None

    def receive(self, folder: RunFolder) -> None:
        """Take the models from rank 0's `folder`. Every rank must call it."""
        for numbers in self._method.batches():
            self._states |= hand_out(self._method, numbers, self._setup, folder)

    def outputs(self, x: Tensor, clients: Tensor) -> Tensor:
        """Return the outputs for stored examples of these `clients`, with their label priors.

        Each row of the result depends on its own example alone. A network that is not built in
        might mix the examples of a batch, so it gets them one by one.
        """
        outputs = torch.zeros(len(x), self._setup.data.task.width, device=self._setup.data.device)
        for client in clients.unique().tolist():
            model = self._model_of(client)
            (rows,) = torch.nonzero(clients == client, as_tuple=True)
            batches = [rows] if self._setup.architectures.built_in else rows.split(1)
            for batch in batches:
                outputs[batch] = model.outputs(client, x[batch].cpu().numpy())
        return outputs

    def _model_of(self, client: int) -> HandedModel:
        number = int(self._method.groups[client])
        if self._built is None or self._built.number != number:
            self._built = HandedModel(self._method, number, self._states[number], self._setup)
        return self._built


def _with_state(template: nn.Module, state: State) -> nn.Module:
    """Return a copy of a network with a model file's tensors, and with any clients' intercepts.

    It shares the frozen parameters that the file leaves out with the template.
    """
    prefix = "network." if OWN in state else ""
    shared = {
        id(parameter): parameter
        for name, parameter in template.named_parameters()
        if prefix + name not in state
    }
    model = copy.deepcopy(template, shared)
    if OWN in state:
        device = next(template.parameters()).device
        model = WithIntercepts(model, state[OWN].to(device))
    load_sent_state(model, state)
    return model
