"""FedRep (Collins et al., 2021): a shared body, and a head that each client keeps."""

import numpy as np
from torch import Tensor

from aclmpi.models.layers import head_places
from aclmpi.training.bench import Bench
from aclmpi.training.crew import Lesson, Phase
from aclmpi.training.rounds import Output, RoundMethod
from aclmpi.training.wave import Job


class FedRep(RoundMethod):
    def __init__(self, bench: Bench, job: Job) -> None:
        super().__init__(bench, job)
        crew = self.crews[0]
        self.head, self.body = head_places(bench.model)
        self.columns = crew.columns(self.head)
        self.first_head = crew.initial[self.columns]

    def begin(self, number: int, drawn: np.ndarray) -> Lesson:
        return Lesson(
            [Phase(self.config.epochs, self.head), Phase(self.config.body_epochs, self.body)]
        )

    def start(self, client: int) -> Tensor:
        """The loop averages whole vectors; the mean head is never used."""
        head = self.personal.get(client, self.first_head)
        return self.shared[0].index_copy(0, self.columns, head)

    def keep(self, client: int, vector: Tensor) -> None:
        self.personal[client] = vector[self.columns]

    def outputs(self) -> list[Output]:
        return [Output(np.arange(len(self.job.groups)), self.start)]
