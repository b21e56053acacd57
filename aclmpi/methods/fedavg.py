"""FedAvg (McMahan et al., 2017): local epochs, then the mean of the models by examples.

It is `RoundMethod` with nothing overridden.
"""

from aclmpi.engine.rounds.method import RoundMethod
from aclmpi.methods.baselines import centralized
from aclmpi.methods.method import Method
from aclmpi.methods.training import InRounds

METHOD = Method(
    centralized,
    training=InRounds(RoundMethod),
    averages_weights=True,
    joinable=True,
    private="client",
)
