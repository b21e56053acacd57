"""Running a trained model on examples as a source gives them."""

import math
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import torch
from torch import Tensor, nn

from aclmpi.data.features.encoding import Encoding
from aclmpi.data.spool import Inputs
from aclmpi.models.inference import in_batches
from aclmpi.models.personal import InputOptions, Personal, input_options


@dataclass(frozen=True, kw_only=True)
class Inference:
    """Prepares examples as one run's training did, and feeds them to a model in batches."""

    encoding: Encoding
    channels_last: bool  # the memory layout of images

    def prepare(self, x: Tensor, **options: Unpack[InputOptions]) -> Tensor:
        """Return stored examples as a model takes them: cropped and standardised."""
        return self.encoding.prepare(x, channels_last=self.channels_last, **options)

    def inputs(self, x: Inputs, rows: Tensor, **options: Unpack[InputOptions]) -> Tensor:
        """Return these `rows` of the examples `x` as a model takes them."""
        return self.prepare(torch.from_numpy(np.asarray(x[rows.numpy()])), **options)

    def outputs(
        self, model: nn.Module, x: Inputs, rows: Tensor, places: Tensor | None = None
    ) -> Tensor:
        """Return a model's outputs for these `rows` of the examples `x`.

        `places` has, for every row of `x`, its client's place among the model's clients. A model
        of one client needs none.
        """

        def batch_outputs(batch: Tensor) -> Tensor:
            batch_places = torch.zeros_like(batch) if places is None else places[batch]
            inputs = self.inputs(x, batch, **input_options(model))
            return call_model(model, inputs, batch_places)

        return in_batches(model, rows, math.prod(x.shape[1:]), batch_outputs)


def call_model(model: nn.Module, x: Tensor, places: Tensor) -> Tensor:
    """Return a model's outputs. One with weights for each client is told whose each example is."""
    if isinstance(model, Personal):
        return model(x, places)
    return model(x)
