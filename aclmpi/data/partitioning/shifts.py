"""`data.shift`: feature shift and concept shift, planted in groups of simulated clients."""

import numpy as np

from aclmpi.config.data import ShiftConfig
from aclmpi.seeding import stream


def count_shift_groups(shift: ShiftConfig) -> int:
    """Return how many groups of clients see the data in a way of their own."""
    if shift.kind == "none":
        return 1
    return len(shift.angles) or shift.groups


def apply_shift(
    x: np.ndarray, y: np.ndarray, shift: ShiftConfig, *, group: int, classes: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the images (n, height, width, channels) and their labels as `group` sees them.

    A rotation turns the images. A permutation renames the classes, in every group but the first.
    """
    if shift.kind == "rotation":
        degrees = shift.angles[group] if shift.angles else 360 * group / shift.groups
        return rotate_images(x, degrees), y
    if shift.kind == "permutation" and group > 0:
        new_labels = stream(seed, "permutation", group).permutation(classes)
        return x, new_labels[y]
    return x, y


def rotate_images(x: np.ndarray, degrees: float) -> np.ndarray:
    """Return the images (n, height, width, channels) turned anticlockwise.

    Right angles are exact. Other angles are interpolated bilinearly, and leave black corners.
    """
    if degrees % 90 == 0:
        return np.rot90(x, int(degrees // 90), axes=(1, 2))
    if len(x) == 0:
        return x

    import torch
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.functional import rotate

    channels_first = torch.from_numpy(np.ascontiguousarray(x)).permute(0, 3, 1, 2)
    turned = rotate(channels_first, degrees, InterpolationMode.BILINEAR)
    return turned.permute(0, 2, 3, 1).numpy()
