"""`train.augment`: random flips and crops of training images.

The caller brings the random numbers, so an image is changed alike on whichever rank it lands.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

# Random numbers for each image: whether to flip it, and how far down and across to move it.
DRAWS = 3
# `crop` pads each side by this share of the image, which is the usual 4 pixels of 32.
PADDING = 1 / 8


def augment_images(x: Tensor, kinds: Collection[str], draws: Tensor) -> Tensor:
    """Return the images flipped and cropped at random, as far as `kinds` names those.

    `x` is (n, channels, height, width) and standardised, so padding with 0 adds the mean colour.
    `draws` is (n, DRAWS), uniform in [0, 1).
    """
    count, _, height, width = x.shape
    flip_draws, row_draws, column_draws = draws.split(1, dim=1)

    # Both changes only choose which row and column each pixel comes from, so one gather does both.
    rows = torch.arange(height, device=x.device).expand(count, -1)
    columns = torch.arange(width, device=x.device).expand(count, -1)
    if "flip" in kinds:
        columns = torch.where(flip_draws < 0.5, width - 1 - columns, columns)
    if "crop" in kinds:
        pad_rows = max(1, round(PADDING * height))
        pad_columns = max(1, round(PADDING * width))
        x = nn.functional.pad(x, (pad_columns, pad_columns, pad_rows, pad_rows))
        rows = rows + random_offsets(row_draws, 2 * pad_rows)
        columns = columns + random_offsets(column_draws, 2 * pad_columns)
    return gather_pixels(x.permute(0, 2, 3, 1), rows, columns).permute(0, 3, 1, 2)


def random_offsets(draws: Tensor, largest: int) -> Tensor:
    """Turn uniform numbers in [0, 1) into whole numbers from 0 to `largest`."""
    return (draws * (largest + 1)).long().clamp(max=largest)


def gather_pixels(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return, of each image i in `x` (n, height, width, channels), `rows[i]` and `columns[i]`."""
    images = torch.arange(len(x), device=x.device)
    return x[images[:, None, None], rows[:, :, None], columns[:, None, :]]
