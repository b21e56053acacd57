"""FedAvg (McMahan et al., 2017): local epochs, then the mean of the models by examples."""

from aclmpi.training.rounds import RoundMethod


class FedAvg(RoundMethod):
    """The round loop as it stands."""
