"""Whose each of a model's tensors is. This module alone decides that.

group    Trained on the examples of all the model's clients. This is the default.
client   Kept by one client, and never summed with another's. Either a round-based method names
         some parameters as each client's `own`, or a `Personal` model has a row for each client.
frozen   Nobody's: training leaves it alone. A run stores it once, and no message or model file
         repeats it.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.errors import InputError
from aclmpi.models.state import State, host_copy, layer_of, load_state, trainable

# In a `Personal` model, how the names begin of tensors with a row for each client, or each group.
CLIENT_ROWS = "own_"
GROUP_ROWS = "group_"
# The attribute in which a network, and so each copy of it, remembers which of its frozen tensors
# the run has stored: a digest by name.
STORED_FROZEN = "_aclmpi_stored_frozen"


class Scopes:
    """A model's tensors, sorted by scope.

    A "place" is a position among the `trained` parameters. `own` has the places of those that
    each client keeps, and `shared` of the group's.
    """

    def __init__(self, model: nn.Module, own: Sequence[int] = ()) -> None:
        self._model = model
        self.trained = trainable(model)
        self.frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        self.own = list(own)
        self.shared = [place for place in range(len(self.trained)) if place not in self.own]

    @cached_property
    def buffers(self) -> list[Tensor]:
        """The buffers that `state_dict` has, such as BatchNorm's statistics; frozen ones too."""
        saved = self._model.state_dict().keys()
        return [buffer for name, buffer in self._model.named_buffers() if name in saved]

    def is_frozen(self, tensor: Tensor) -> bool:
        """Return whether training leaves this parameter or buffer of the model alone.

        A buffer is frozen if its layer stays in evaluation mode while the model trains, so ask
        while the model is in training mode.
        """
        return id(tensor) in self._frozen_ids

    def columns(self, places: Sequence[int]) -> np.ndarray:
        """Return the positions of the parameters at `places` in a flat buffer of all `trained`."""
        sizes = [parameter.numel() for parameter in self.trained.values()]
        chosen = np.isin(np.arange(len(sizes)), places)
        return np.flatnonzero(np.repeat(chosen, sizes))

    @cached_property
    def _frozen_ids(self) -> set[int]:
        tensors: list[Tensor] = list(self.frozen)
        for module in self._model.modules():
            if not module.training:
                tensors.extend(module.buffers(recurse=False))
        return {id(tensor) for tensor in tensors}


def head_places(model: nn.Module) -> list[int]:
    """Return the places of the last trained layer's parameters, which FedRep's clients keep."""
    layers = [layer_of(name) for name in trainable(model)]
    head = [place for place, layer in enumerate(layers) if layer == layers[-1]]
    if len(head) == len(layers):
        raise InputError("fedrep needs a body below the model's last layer. Add a hidden layer.")
    return head


def has_client_rows(name: str) -> bool:
    """Return whether the tensor of this name in a `Personal` model has a row for each client."""
    return _last_part(name).startswith(CLIENT_ROWS)


def has_group_rows(name: str) -> bool:
    """Return whether the tensor of this name in a `Personal` model has a row for each group."""
    return _last_part(name).startswith(GROUP_ROWS)


def select_rows(state: State, *, clients: np.ndarray, group: int) -> State:
    """Return the state of a `Personal` model as it is for these `clients` of one `group` alone."""
    selected = {}
    for name, tensor in state.items():
        if has_client_rows(name):
            selected[name] = tensor[torch.as_tensor(clients)]
        elif has_group_rows(name):
            selected[name] = tensor[torch.as_tensor([group])]
        else:
            selected[name] = tensor
    return selected


def frozen_state(model: nn.Module) -> State:
    """Return a copy of the frozen part of a model's `state_dict`. It must be in training mode."""
    scopes = Scopes(model)
    tensors = model.state_dict(keep_vars=True)
    return {name: host_copy(tensor) for name, tensor in tensors.items() if scopes.is_frozen(tensor)}


def adopt_stored_frozen(template: nn.Module, frozen: State) -> None:
    """Give a network the frozen tensors that the run has stored, which need not be sent again.

    From then on, `state_to_send` leaves them out, for this network and for copies of it.
    """
    if frozen:
        load_state(template, frozen, strict=False)
        vars(template)[STORED_FROZEN] = {name: _digest(tensor) for name, tensor in frozen.items()}


def state_to_send(model: nn.Module) -> State:
    """Return a copy of a model's `state_dict`, without the frozen tensors that are stored.

    A model may change a frozen tensor by itself, as it does a moving average of its weights.
    Such a tensor differs from the stored one, and stays in.
    """
    stored = _stored_digests(model)
    state = {}
    for name, tensor in model.state_dict().items():
        is_stored = name in stored and _digest(tensor) == stored[name]
        if not is_stored:
            state[name] = host_copy(tensor)
    return state


def load_sent_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load what `state_to_send` gave. The model keeps the frozen tensors that were left out."""
    left_out = _stored_digests(model).keys() - state.keys()
    kept = {name: tensor for name, tensor in model.state_dict().items() if name in left_out}
    load_state(model, {**kept, **state})


def _stored_digests(model: nn.Module) -> dict[str, bytes]:
    """Return the digests of the stored frozen tensors of `model`, or of a network that it wraps."""
    for path, module in model.named_modules():
        if STORED_FROZEN in vars(module):
            prefix = f"{path}." if path else ""
            return {prefix + name: digest for name, digest in vars(module)[STORED_FROZEN].items()}
    return {}


def _digest(tensor: Tensor) -> bytes:
    as_bytes = host_copy(tensor).view(-1).view(torch.uint8)
    return hashlib.sha256(as_bytes.numpy().data).digest()


def _last_part(name: str) -> str:
    _, _, last = name.rpartition(".")
    return last
