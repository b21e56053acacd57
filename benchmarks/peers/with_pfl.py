"""FedAvg in pfl-research. Start one process a core, as its guide to fast simulations says."""

import os
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from task import load


class Clock(TrainingProcessCallback):
    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        load(sys.argv[1]).note(model.pytorch_model.state_dict())
        return False, Metrics()


def cohorts(users: int, size: int) -> Iterator[int]:
    """Without repeats in a round, as the other two draw. All workers must draw the same users."""
    rng = np.random.default_rng(0)
    while True:
        yield from rng.choice(users, size, replace=False).tolist()


if __name__ == "__main__":
    task, clock = load(sys.argv[1]), Clock()
    settings, network = task.settings, task.model()
    network.loss = lambda x, y, eval=False: torch.nn.functional.cross_entropy(network(x), y)
    network.metrics = lambda x, y: {"loss": Weighted(network.loss(x, y).item() * len(y), len(y))}
    users = [task.client(number) for number in range(len(task.y))]

    def shuffled(user: int) -> Dataset:
        order = torch.randperm(len(users[user][1]))
        return Dataset(tuple(part[order] for part in users[user]), user_id=str(user))

    sampler = cohorts(len(users), task.cohort).__next__
    data = FederatedDataset(shuffled, sampler)
    central = torch.optim.SGD(network.parameters(), lr=1.0)
    precision = torch.bfloat16 if settings["bf16"] else None
    FederatedAveraging().run(
        # Clients are evaluated only in the first round, which is not timed.
        NNAlgorithmParams(task.fed["rounds"], 10**9, task.cohort, val_cohort_size=0),
        SimulatedBackend(training_data=data, val_data=None),
        PyTorchModel(
            network,
            partial(torch.optim.SGD, momentum=task.fed["momentum"]),
            central,
            amp_dtype=precision,
        ),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=task.fed["lr"],
            local_batch_size=task.fed["batch"],
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    if os.environ["PFL_WORKER_RANK"] == "0":
        task.report()
