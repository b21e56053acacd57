"""FedProx (Li et al., 2020): FedAvg, with μ/2 ‖w − w_global‖² added to each client's loss."""

import numpy as np

from aclmpi.training.crew import Lesson
from aclmpi.training.rounds import RoundMethod


class FedProx(RoundMethod):
    def begin(self, number: int, drawn: np.ndarray) -> Lesson:
        return super().begin(number, drawn)._replace(proximal=(self.config.mu, self.shared[0]))
