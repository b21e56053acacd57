"""Feature and concept shift, planted by group."""

import numpy as np

from aclmpi.config.schema import ShiftConfig
from aclmpi.seeding import stream


def group_count(shift: ShiftConfig) -> int:
    return len(shift.angles) or shift.groups


def shifted(
    x: np.ndarray, y: np.ndarray, shift: ShiftConfig, group: int, classes: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Images (n, height, width, channels) and labels, as `group` sees them."""
    if shift.kind == "rotation":
        return rotated(x, shift.angles[group] if shift.angles else 360 * group / shift.groups), y
    if shift.kind == "permutation" and group > 0:
        return x, stream(seed, "permutation", group).permutation(classes)[y]
    return x, y


def rotated(x: np.ndarray, degrees: float) -> np.ndarray:
    """Anticlockwise: exact for right angles, else bilinear with black corners."""
    if degrees % 90 == 0:
        return np.rot90(x, int(degrees // 90), axes=(1, 2))
    if len(x) == 0:
        return x
    import torch
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.functional import rotate

    images = torch.from_numpy(np.ascontiguousarray(x)).permute(0, 3, 1, 2)
    return rotate(images, degrees, InterpolationMode.BILINEAR).permute(0, 2, 3, 1).numpy()
