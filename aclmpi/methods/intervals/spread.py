"""How large a row's error should be, relative to the usual one; and the file that stores this."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from aclmpi.data.spool import Inputs, in_blocks
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.storage.files import missing_or_damaged, read_arrays, write_arrays
from aclmpi.storage.folder import RunFolder

SPREAD = Label("how the width of an interval follows the row", Content.MODEL)

FILE_NAME = "spread.npz"
# An input counts up to so many deviations from its mean.
INPUT_LIMIT = 2.5
# The logarithm of a spread stays within this of the usual one's.
MAX_LOG_SPREAD = 3.0


@dataclass(frozen=True, kw_only=True)
class Spread:
    """A log-linear model of the size of an error, and what a small client adds to that.

    Its terms are a ramp between each two `knots` of the prediction, and for some inputs their
    value and their distance from the mean. The fields are stored under these names.
    """

    knots: np.ndarray  # of the coded prediction
    columns: np.ndarray  # of the inputs that matter
    means: np.ndarray  # of those, as an example is stored
    stds: np.ndarray
    centres: np.ndarray  # of the terms, over the training rows
    weights: np.ndarray
    # These are single numbers.
    variance_ratio: np.ndarray  # between clients, over that within one
    usual_doubt: np.ndarray  # the mean `level_doubts` of the rows that the model was fitted to
    noise_variance: np.ndarray  # within a client, in squared spreads

    def of_rows(self, x: Inputs, predictions: np.ndarray, sizes: np.ndarray | int) -> np.ndarray:
        """Return the spread of each stored example, given its coded prediction.

        `sizes` has the number of examples to which its client's own weights were fitted.
        """
        sizes = np.broadcast_to(sizes, len(x))
        spreads = np.zeros(len(x))
        start = 0
        for block in in_blocks(x):
            rows = slice(start, start + len(block))
            of_block = torch.from_numpy(predictions[rows])
            spreads[rows] = self.of_tensors(torch.from_numpy(block), of_block, sizes[rows]).numpy()
            start = rows.stop
        return spreads

    def of_tensors(self, x: Tensor, predictions: Tensor, sizes: np.ndarray | int) -> Tensor:
        """Return what `of_rows` does, by operations that an export can trace."""
        terms = ramps(predictions.double(), torch.tensor(self.knots))
        if len(self.columns):
            stored = x.index_select(1, torch.tensor(self.columns)).double()
            inputs = (stored - torch.tensor(self.means)) / torch.tensor(self.stds)
            terms = torch.cat([terms, input_terms(inputs)], 1)
        log_spreads = ((terms - torch.tensor(self.centres)) * torch.tensor(self.weights)).sum(1)
        variances = (2 * log_spreads.clamp(-MAX_LOG_SPREAD, MAX_LOG_SPREAD)).exp()

        # A client's level is as doubtful for a quiet row as for a noisy one, so variances add.
        usual_doubt = float(self.usual_doubt)
        further_doubts = level_doubts(sizes, float(self.variance_ratio)) - usual_doubt
        adjusted = variances + float(self.noise_variance) * torch.tensor(further_doubts)
        return torch.maximum(adjusted, variances / (1 + usual_doubt)).sqrt()


def ramps(predictions: Tensor, knots: Tensor) -> Tensor:
    """Return how far each prediction is from each knot to the next, from 0 to 1."""
    return ((predictions[:, None] - knots[:-1]) / (knots[1:] - knots[:-1])).clamp(0, 1)


def input_terms(inputs: Tensor) -> Tensor:
    """Return standardised inputs, drawn in, and beside them their absolute values."""
    drawn_in = inputs.clamp(-INPUT_LIMIT, INPUT_LIMIT)
    return torch.cat([drawn_in, drawn_in.abs()], 1)


def level_doubts(sizes: np.ndarray | int, variance_ratio: float | np.ndarray) -> np.ndarray:
    """Return the variance of a client's own level, given so many examples, over that within it.

    That is r / (1 + n r) for a random intercept, where r is `variance_ratio`.
    """
    return np.asarray(variance_ratio / (1 + sizes * variance_ratio))


def write_spread(folder: RunFolder, method: str, spread: Spread | None) -> None:
    """Store a method's spread beside its models, if it has one."""
    if spread:
        write_arrays(_path(folder, method), vars(spread))


def read_spread(folder: RunFolder, method: str) -> Spread | None:
    """Return a method's spread, or None if its intervals have one width for each client."""
    path = _path(folder, method)
    if not path.exists():
        return None
    arrays = read_arrays(path, "")
    if arrays.keys() != {field.name for field in fields(Spread)}:
        raise missing_or_damaged(path)
    return Spread(**arrays)


def _path(folder: RunFolder, method: str) -> Path:
    return folder.model_path(method, 0).with_name(FILE_NAME)
