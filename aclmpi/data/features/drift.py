"""Whether new inputs are like the training data, by a few measures of each example.

A run stores each measure's usual range. Warnings are for a wrong unit or a wrong kind of file;
a subtler change of the distribution goes unnoticed.
"""

import itertools

import numpy as np

from aclmpi.data.features.encoding import Encoding
from aclmpi.distributed.quantiles import quantiles
from aclmpi.distributed.world import World

SAMPLE = 20_000
MAX_COLUMNS = 256
# Beyond the training range, in its widths: for any example, and for most of them.
FAR, OUTSIDE = 10.0, 0.5
MIN_ROWS = 5
SIZE = "the size of the inputs"


def measures(x: np.ndarray, encoding: Encoding) -> dict[str, np.ndarray]:
    """By name, in the user's units."""
    if "features" in encoding.reader:
        found, at = {}, 0
        for f in encoding.reader["features"]:
            if f["categories"] is None:
                found[f"column '{f['name']}'"] = x[:, at] * f["std"] + f["mean"]
            at += 1 + f["flagged"] if f["categories"] is None else len(f["categories"])
        return found
    if encoding.text or "backbone" in encoding.reader:
        return {}
    flat = x.reshape(len(x), int(np.prod(encoding.shape)))
    blocks = np.array_split(flat, flat.size // 2**22 + 1)
    found = {SIZE: np.concatenate([np.abs(block, dtype=float).mean(1) for block in blocks])}
    if x.ndim == 2 and x.shape[1] <= MAX_COLUMNS:
        found |= {f"input {i}": x[:, i] for i in range(x.shape[1])}
    return found


def sample_rows(starts: np.ndarray, total: int) -> np.ndarray:
    """Evenly of each client's rows, and so the same on any number of ranks."""
    step = -(-total // SAMPLE)
    own = (np.arange(*span, step) for span in itertools.pairwise(starts))
    return np.concatenate([np.zeros(0, np.int64), *own])


def usual_ranges(x: np.ndarray, encoding: Encoding, world: World) -> dict[str, list[float]]:
    """Collective: the least and the greatest value, and a small and the median size of one."""
    if not (found := measures(x, encoding)):
        return {}
    values = np.column_stack(list(found.values()))
    both = quantiles(np.hstack([values, np.abs(values)]), np.array([0, 1, 0.02, 0.5]), world)
    ends, sizes = both[: len(found), :2].astype(float), both[len(found) :, 2:].astype(float)
    # Coarsely, so that they are no one's own values.
    grain = 10 ** np.floor(np.log10(np.diff(ends).clip(1e-30)) - 1)
    ends = np.hstack([np.floor(ends[:, :1] / grain), np.ceil(ends[:, 1:] / grain)]) * grain
    return {
        name: [*(float(f"{v:.8g}") for v in own), *(float(f"{v:.2g}") for v in size)]
        for name, own, size in zip(found, ends, sizes, strict=True)
    }


def unlike_training(x: np.ndarray, encoding: Encoding, usual: dict[str, list[float]]) -> list[str]:
    """A warning, if one is due. Without `usual`, a table's means and deviations stand in."""
    usual = usual or {
        f"column '{f['name']}'": [f["mean"] - 3 * f["std"], f["mean"] + 3 * f["std"], 0, 0]
        for f in encoding.reader.get("features", [])
    }
    findings = []
    for name, values in measures(x, encoding).items():
        if name not in usual:
            continue
        low, high, small, median = usual[name]
        width, sizes = (high - low) or abs(high) or np.inf, np.abs(values)
        beyond = np.maximum(low - values, values - high) / width
        odd = beyond > (OUTSIDE if np.mean(beyond > OUTSIDE) > 0.25 else FAR)
        if name == SIZE:
            odd |= sizes < min(small / 5, median / 20)
            odd &= odd.mean() > 0.25 or beyond > FAR
        elif len(x) >= MIN_ROWS and 0 < sizes.max() < median / 10 and np.median(sizes) < small:
            odd[:] = True
        if odd.any():
            findings.append(
                f"{name} is about {np.median(values[odd]):.3g} in {odd.sum():,} of {len(x):,} "
                f"examples, and ran from {low:g} to {high:g}"
            )
    if not findings:
        return []
    more = f"; and so on for {len(findings) - 3} more" * (len(findings) > 3)
    return [
        f"Warning: these inputs are unlike the training data, so the model may be far off: "
        f"{'; '.join(findings[:3])}{more}. Check their units."
    ]
