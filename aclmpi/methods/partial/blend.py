"""The model that a client gets under partial pooling."""

from typing import cast

from aclmpi.models import table
from aclmpi.models.state import State


class Blend(table.Blend):
    """The weighted mean of the outputs of the members' parts."""

    @classmethod
    def of(cls, state: State) -> "Blend":
        """Return the blend of one group's file."""
        return cast(Blend, super().of(state))

    def own_weights(self) -> dict[str, list[float]]:
        """Return the clients' own weights as plain lists, as a joined client's file has them."""
        return {name: values.flatten().tolist() for name, values in self.own().items()}
