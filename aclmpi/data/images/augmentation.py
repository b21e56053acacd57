"""Random changes to training images. The caller brings the random numbers, so any rank agrees."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

# For each image: whether to flip it, and how far down and across to move it.
DRAWS = 3
# `crop` pads each side by this share of the image, which is the usual 4 pixels of 32.
PADDING = 1 / 8


def augmented(x: Tensor, kinds: Collection[str], draws: Tensor) -> Tensor:
    """`x` is (n, channels, height, width), standardised, and `draws` (n, DRAWS) in [0, 1)."""
    count, _, height, width = x.shape
    rows, columns = (torch.arange(n, device=x.device).expand(count, -1) for n in (height, width))
    if "flip" in kinds:
        columns = torch.where(draws[:, :1] < 0.5, width - 1 - columns, columns)
    if "crop" in kinds:
        down, across = (max(1, round(PADDING * side)) for side in (height, width))
        x = nn.functional.pad(x, (across, across, down, down))
        rows = rows + (draws[:, 1:2] * (2 * down + 1)).long().clamp(max=2 * down)
        columns = columns + (draws[:, 2:] * (2 * across + 1)).long().clamp(max=2 * across)
    examples = torch.arange(count, device=x.device)[:, None, None]
    return x.permute(0, 2, 3, 1)[examples, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
