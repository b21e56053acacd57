"""FedAvg (McMahan et al., 2017): local epochs, then the mean of the models by examples."""

from aclmpi.engine.rounds.work import RoundMethod
from aclmpi.methods.baselines import centralized
from aclmpi.methods.method import Method

METHOD = Method(centralized, RoundMethod, averages_weights=True, joinable=True, private="client")
