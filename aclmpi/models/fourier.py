"""A 5×5 convolution that a CPU computes in the Fourier domain, as real matrix products.

A direct convolution already runs at the processor's peak, so only less arithmetic helps. On
the small maps of the built-in networks, this needs about two fifths as much.

The maps and the kernels are transformed down their rows and then across their columns, multiplied
at each frequency with a sum over the channels, and transformed back. The maps are real, so only
half of the rows' frequencies are needed.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor, nn

# Outside these limits, transforming the kernels or the maps costs more than it saves.
MIN_BATCH = 6
MIN_CHANNELS = 32
MIN_SIDE = 8
MAX_SIDE = 16


@dataclass(frozen=True, kw_only=True)
class Transforms:
    """Real matrices for a 2-D Fourier transform and its inverse, one axis at a time.

    With a + ib from a map and c + id from a kernel, their product has the real and imaginary parts
    (a, b) c + (−b, a) d, which takes four real products. Three would do, but the transformed
    kernels would be half as large again, and their cost does not shrink with the batch when a team
    shares it.
    """

    rows: Tensor
    columns: Tensor  # gives (a, b)
    columns_turned: Tensor  # gives (−b, a)
    kernel_rows: Tensor
    kernel_columns_real: Tensor  # gives c
    kernel_columns_imaginary: Tensor  # gives d
    columns_back: Tensor
    rows_back: Tensor


class Conv5x5(nn.Conv2d):
    """An `nn.Conv2d` with the same parameters and result, by the cheaper of two routes."""

    def __init__(self, channels: int, filters: int, padding: int) -> None:
        super().__init__(channels, filters, 5, padding=padding)

    def forward(self, input: Tensor) -> Tensor:
        if self.bias is not None and self._fourier_pays(input):
            return fourier_conv2d(input, self.weight, self.bias, int(self.padding[0]))
        return super().forward(input)

    def _fourier_pays(self, x: Tensor) -> bool:
        if not self.training:  # a prediction must not depend on the size of its batch
            return False
        if x.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
            return False
        batch, channels, height, width = x.shape
        if batch < MIN_BATCH or channels < MIN_CHANNELS:
            return False
        return height == width and MIN_SIDE <= height <= MAX_SIDE


def fourier_conv2d(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """Return `conv2d` with stride 1, for square maps `x` of shape (batch, channels, side, side)."""
    batch, channels, side, _ = x.shape
    filters, _, kernel, _ = weight.shape
    transforms = _transforms(side, kernel, padding, x.dtype)
    half = len(transforms.rows) // 2  # the frequencies down the rows
    output_side = len(transforms.rows_back)

    maps = transforms.rows @ x.permute(2, 3, 0, 1).reshape(side, -1)
    kernels = transforms.kernel_rows @ weight.permute(2, 3, 1, 0).reshape(kernel, -1)

    # From here on, the first axis runs over the 2-D frequencies.
    map_shape = (-1, 2 * batch, channels)
    kernel_shape = (-1, channels, filters)
    plain = _across(transforms.columns, maps, half).view(map_shape)
    turned = _across(transforms.columns_turned, maps, half).view(map_shape)
    real = _across(transforms.kernel_columns_real, kernels, half).view(kernel_shape)
    imaginary = _across(transforms.kernel_columns_imaginary, kernels, half).view(kernel_shape)
    product = torch.bmm(plain, real).baddbmm_(turned, imaginary)

    y = _across(transforms.columns_back, product, half)
    y = transforms.rows_back @ y.view(2 * half, -1)
    y = y.view(output_side, output_side, batch, filters)
    channels_last = y.permute(2, 0, 1, 3).contiguous().add_(bias)
    return channels_last.permute(0, 3, 1, 2)


def _across(matrix: Tensor, values: Tensor, half: int) -> Tensor:
    """Return `matrix` applied across the columns of `values`, at each of `half` row frequencies."""
    return torch.bmm(matrix.expand(half, -1, -1), values.view(half, matrix.shape[1], -1))


@lru_cache(maxsize=16)
def _transforms(side: int, kernel: int, padding: int, dtype: torch.dtype) -> Transforms:
    """Return the matrices for maps of this `side`. They are computed in double precision."""
    # Wrapping around is harmless once it only reaches the zeros of the padding.
    period = side + padding
    half = period // 2 + 1
    inputs = torch.arange(side)
    taps = padding - torch.arange(kernel)  # reversed, since `conv2d` correlates
    outputs = torch.arange(side + 2 * padding - kernel + 1)

    map_waves = _for_complex_inputs(_waves(period, inputs, period))
    kernel_waves = _for_complex_inputs(_waves(period, taps, period))
    return Transforms(
        rows=_interleave_parts(_waves(half, inputs, period)).to(dtype),
        columns=_interleave_parts(map_waves).to(dtype),
        columns_turned=_interleave_parts(1j * map_waves).to(dtype),
        kernel_rows=_interleave_parts(_waves(half, taps, period)).to(dtype),
        kernel_columns_real=kernel_waves.real.contiguous().to(dtype),
        kernel_columns_imaginary=kernel_waves.imag.contiguous().to(dtype),
        columns_back=_columns_back(outputs, period).to(dtype),
        rows_back=_rows_back(outputs, period, half).to(dtype),
    )


def _waves(frequencies: int, positions: Tensor, period: int) -> Tensor:
    """Return exp(−2πi k p / period) for each frequency k and position p."""
    turns = torch.outer(torch.arange(frequencies), positions).double() / period
    return torch.exp(-2j * math.pi * turns)


def _for_complex_inputs(waves: Tensor) -> Tensor:
    """Return `waves` as they act on a vector of all real parts, followed by all imaginary ones."""
    return torch.cat([waves, 1j * waves], 1)


def _interleave_parts(waves: Tensor) -> Tensor:
    """Return a real matrix with two rows for each complex one: its real and its imaginary part."""
    return torch.stack([waves.real, waves.imag], 1).flatten(0, 1)


def _columns_back(outputs: Tensor, period: int) -> Tensor:
    """Return the inverse transform across the columns, to the positions `outputs`."""
    waves = _waves(period, -outputs, period).T / period
    on_both_parts = torch.stack([waves, 1j * waves], 2).flatten(1)
    return torch.cat([on_both_parts.real, on_both_parts.imag])


def _rows_back(outputs: Tensor, period: int, half: int) -> Tensor:
    """Return the inverse transform down the rows, from `half` frequencies to real values."""
    # A frequency also stands for its mirror image, unless it is its own.
    multiplicity = torch.tensor([1 if 2 * k % period == 0 else 2 for k in range(half)])
    waves = _waves(half, -outputs, period).T * multiplicity / period
    return torch.stack([waves.real, -waves.imag], 2).flatten(1)
