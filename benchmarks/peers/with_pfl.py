"""FedAvg in pfl-research. Start one process a core, as its guide to fast simulations says."""

import os
import sys
import time

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from task import load


class Clock(TrainingProcessCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        self.ends.append(time.perf_counter())
        return False, Metrics()


if __name__ == "__main__":
    np.random.seed(0)  # all workers must draw the same users
    task, clock = load(sys.argv[1]), Clock()
    settings, network = task.settings, task.model()
    network.loss = lambda x, y, eval=False: torch.nn.functional.cross_entropy(network(x), y)
    network.metrics = lambda x, y: {"loss": Weighted(network.loss(x, y).item() * len(y), len(y))}
    users = [task.client(number) for number in range(len(task.y))]
    sampler = get_user_sampler("random", list(range(len(users))))
    data = FederatedDataset(lambda user: Dataset(users[user], user_id=str(user)), sampler)
    central = torch.optim.SGD(network.parameters(), lr=1.0)
    precision = torch.bfloat16 if settings["bf16"] else None
    FederatedAveraging().run(
        # Clients are evaluated only in the first round, which is not timed.
        NNAlgorithmParams(settings["rounds"], 10**9, settings["cohort"], val_cohort_size=0),
        SimulatedBackend(training_data=data, val_data=None),
        PyTorchModel(network, torch.optim.SGD, central, amp_dtype=precision),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.1, local_batch_size=10),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    if os.environ["PFL_WORKER_RANK"] == "0":
        task.report(clock.ends, network)
