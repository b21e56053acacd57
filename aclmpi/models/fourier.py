"""A 5×5 convolution that a CPU computes in the Fourier domain, as real matrix products.

A direct convolution already runs at the processor's peak, so only less arithmetic helps. On
the small maps of the built-in networks, this needs about two fifths as much.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

# Below these, transforming the kernels or the maps costs more than it saves.
MIN_BATCH = 6
MIN_CHANNELS = 32
MAX_SIDE = 16


class Transforms(NamedTuple):
    """Real matrices for a 2-D transform, one axis at a time.

    A complex product is two real ones: (a + ib)(c + id) has the parts (a, b) c + (−b, a) d.
    Three would do, but the transformed kernels would be half as large again, and their cost
    does not shrink with the batch when a team shares it.
    """

    rows: Tensor
    columns: Tensor  # (2, ...): to (a, b), and to (−b, a)
    kernel_rows: Tensor
    kernel_columns: Tensor  # (2, ...): to c, and to d
    columns_back: Tensor
    rows_back: Tensor


def _waves(frequencies: int, positions: Tensor, period: int) -> Tensor:
    turns = torch.outer(torch.arange(frequencies), positions).double() / period
    return torch.exp(-2j * math.pi * turns)


@lru_cache(maxsize=16)
def _transforms(side: int, kernel: int, padding: int, dtype: torch.dtype) -> Transforms:
    # Wrapping around is harmless once it only reaches the zeros of the padding.
    period = side + padding
    half = period // 2 + 1
    inputs, outputs = torch.arange(side), torch.arange(side + 2 * padding - kernel + 1)
    taps = padding - torch.arange(kernel)

    def parts(waves: Tensor) -> Tensor:
        return torch.stack([waves.real, waves.imag], 1).flatten(0, 1)

    rows, kernel_rows = (parts(_waves(half, at, period)) for at in (inputs, taps))
    across, along = (_waves(period, at, period) for at in (inputs, taps))
    across, along = (torch.cat([waves, 1j * waves], 1) for waves in (across, along))
    columns = torch.stack([parts(across), parts(1j * across)])
    kernel_columns = torch.stack([along.real, along.imag])

    back = _waves(period, -outputs, period).T / period
    back = torch.stack([back, 1j * back], 2).flatten(1)
    columns_back = torch.cat([back.real, back.imag])
    mirrored = torch.tensor([1 if 2 * k % period == 0 else 2 for k in range(half)])
    up = _waves(half, -outputs, period).T * mirrored / period
    rows_back = torch.stack([up.real, -up.imag], 2).flatten(1)
    matrices = (rows, columns, kernel_rows, kernel_columns, columns_back, rows_back)
    return Transforms(*(matrix.to(dtype) for matrix in matrices))


def fourier_conv2d(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """`conv2d` with stride 1, for square maps (batch, channels, side, side)."""
    batch, channels, side, _ = x.shape
    filters, _, kernel, _ = weight.shape
    t = _transforms(side, kernel, padding, x.dtype)
    half, out = len(t.rows) // 2, len(t.rows_back)

    def across(matrix: Tensor, values: Tensor) -> Tensor:
        return torch.bmm(matrix.expand(half, -1, -1), values.view(half, matrix.shape[1], -1))

    x = t.rows @ x.permute(2, 3, 0, 1).reshape(side, -1)
    w = t.kernel_rows @ weight.permute(2, 3, 1, 0).reshape(kernel, -1)
    plain, turned = (across(matrix, x).view(-1, 2 * batch, channels) for matrix in t.columns)
    real, imaginary = (across(m, w).view(-1, channels, filters) for m in t.kernel_columns)
    y = across(t.columns_back, torch.bmm(plain, real).baddbmm_(turned, imaginary))
    y = (t.rows_back @ y.view(2 * half, -1)).view(out, out, batch, filters)
    return y.permute(2, 0, 1, 3).contiguous().add_(bias).permute(0, 3, 1, 2)


class Conv5x5(nn.Conv2d):
    """`nn.Conv2d` with the same parameters and result, by the cheaper of two routes."""

    def __init__(self, channels: int, filters: int, padding: int) -> None:
        super().__init__(channels, filters, 5, padding=padding)

    def forward(self, input: Tensor) -> Tensor:
        if self.bias is not None and self._fourier_pays(input):
            return fourier_conv2d(input, self.weight, self.bias, int(self.padding[0]))
        return super().forward(input)

    def _fourier_pays(self, x: Tensor) -> bool:
        # Evaluation stays direct: a prediction must not depend on the size of its batch.
        return (
            self.training
            and x.device.type == "cpu"
            and not torch.is_autocast_enabled("cpu")
            and len(x) >= MIN_BATCH
            and self.in_channels >= MIN_CHANNELS
            and 8 <= x.shape[2] == x.shape[3] <= MAX_SIDE
        )
