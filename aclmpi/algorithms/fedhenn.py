"""Homogeneous FedHeNN (Makhija et al., 2022): FedAvg, aligned with the global representation."""

import numpy as np
from torch import Tensor

from aclmpi.algorithms.alignment import Alignment
from aclmpi.training.bench import Bench
from aclmpi.training.crew import Lesson
from aclmpi.training.rounds import Output, RoundMethod
from aclmpi.training.wave import Job

GLOBAL = "fedhenn-global"


class FedHenn(RoundMethod):
    """`fedhenn` scores each client's latest local model, and `fedhenn-global` their mean."""

    stacks = False

    def __init__(self, bench: Bench, job: Job) -> None:
        super().__init__(bench, job)
        self.names.append(GLOBAL)

    def begin(self, number: int, drawn: np.ndarray) -> Lesson:
        lesson = super().begin(number, drawn)
        if self.config.alignment.eta == 0:
            return lesson
        alignment = Alignment(self.bench, number)
        target = alignment.represent(self.crews[0].load(self.shared[0]), 0)
        return lesson._replace(penalty=alignment.penalty(lambda _: ([target], [1.0])))

    def keep(self, client: int, vector: Tensor) -> None:
        self.personal[client] = vector.clone()

    def outputs(self) -> list[Output]:
        own = Output(
            np.arange(len(self.job.groups)), lambda c: self.personal.get(c, self.shared[0])
        )
        return [own, *super().outputs()]
