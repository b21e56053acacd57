"""`given`: a model for each of the groups that `plan.given` lists."""

import numpy as np

from aclmpi.data.names import value_key
from aclmpi.errors import InputError, listing, suggest
from aclmpi.methods.method import Method
from aclmpi.planning.plan import Plan, by_size
from aclmpi.planning.statistics.clients import ClientStatistics


def given(statistics: ClientStatistics) -> Plan:
    names, listed = statistics.federation.names, statistics.config.plan.given
    if not listed:
        raise InputError(
            "The method given needs its groups. Set plan.given, such as {north: [Oslo, Bergen], "
            "south: [Rome]}."
        )
    places = {value_key(name): i for i, name in enumerate(names)}
    places |= {name: i for i, name in enumerate(names)}
    groups = np.full(len(names), -1)
    for number, members in enumerate(listed.values()):
        for name in members:
            if (client := places.get(name, places.get(value_key(name)))) is None:
                raise InputError(f"plan.given: there is no client '{name}'. {suggest(name, names)}")
            if groups[client] >= 0:
                raise InputError(f"plan.given: client '{name}' is listed twice. Give it one group.")
            groups[client] = number
    if left := [names[i] for i in np.flatnonzero(groups < 0)]:
        raise InputError(f"plan.given has no group for {listing(left)}. List every client once.")
    return Plan(groups, by_size(groups, statistics.sizes), details={"names": list(listed)})


METHOD = Method(given, joinable=True, reads=("plan.given",), private="example", preference=2)
