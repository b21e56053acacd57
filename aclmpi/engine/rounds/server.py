"""The server of a round method. Every rank of the team has the same copy of it."""

from functools import cached_property

from torch import Tensor, nn

from aclmpi.engine.rounds.method import RoundMethod, overrides
from aclmpi.engine.rounds.vectors import WorkingModels
from aclmpi.models.state import State, host_copy

# The names under which a snapshot has the weights, the state and the message.
WEIGHTS = "vector"
STATE_PREFIX = "state/"
MESSAGE_PREFIX = "message/"


class Server:
    """Holds the global models, which all start from the `initial` weight vector."""

    def __init__(self, method: RoundMethod, template: nn.Module, initial: Tensor) -> None:
        self._method = method
        self._template = template
        self.weights = initial.repeat(method.global_models, 1)  # a weight vector for each model
        self.state: State = {}
        self.message: State | None = None

    def update(self, model: int, mean_weights: Tensor, mean_extras: State) -> None:
        """Update a global model by the mean of its clients' weights, and of what else they sent."""
        if not overrides(self._method, "server_update"):
            self.weights[model] = mean_weights
            return
        mean = self._working.to_state(mean_weights) | mean_extras
        module = self._working.load(self.weights[model])
        self.message = self._method.server_update(module, mean, self.state) or None
        self.weights[model] = self._working.vector()

    def snapshot(self) -> State:
        """Return all that the server holds, on the host."""
        snapshot = {WEIGHTS: self.weights.cpu()}
        for name, tensor in self.state.items():
            snapshot[STATE_PREFIX + name] = host_copy(tensor.detach())
        for name, tensor in (self.message or {}).items():
            snapshot[MESSAGE_PREFIX + name] = host_copy(tensor.detach())
        return snapshot

    def restore(self, snapshot: State) -> None:
        """Take up what `snapshot` gave."""
        self.weights.copy_(snapshot[WEIGHTS])
        self.state = self._entries_under(STATE_PREFIX, snapshot)
        self.message = self._entries_under(MESSAGE_PREFIX, snapshot) or None

    @cached_property
    def _working(self) -> WorkingModels:
        """The module that `server_update` is given. No client's example ever passes through it."""
        return WorkingModels(self._template, 1)

    def _entries_under(self, prefix: str, snapshot: State) -> State:
        return {
            name.removeprefix(prefix): tensor.to(self.weights.device)
            for name, tensor in snapshot.items()
            if name.startswith(prefix)
        }
