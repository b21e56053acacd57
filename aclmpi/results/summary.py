"""The parts of results.json."""

import contextlib
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from aclmpi.parallel.world import World
from aclmpi.results.scores import per_client
from aclmpi.version import VERSION


def grouping(groups: np.ndarray) -> dict[str, Any]:
    return {"groups": groups.tolist(), "models": int(groups.max()) + 1}


def accuracies(hits: np.ndarray, test_sizes: np.ndarray) -> dict[str, Any]:
    """A client without test examples has None, and no part in the mean."""
    scores = per_client(hits, test_sizes)
    listed = [None if np.isnan(score) else score for score in scores.tolist()]
    return {"accuracy": float(np.nanmean(scores)), "per_client": listed}


def curves(
    losses: np.ndarray, steps: int, marks: list[int], scores: np.ndarray
) -> dict[str, list[tuple[int, float]]]:
    """(step, value) pairs. `losses` has the sum over each of some equal runs of steps."""
    ends = -(-np.arange(len(losses) + 1) * steps // len(losses))
    return {
        "loss": list(
            zip(ends[1:].tolist(), (losses / np.diff(ends)).round(5).tolist(), strict=True)
        ),
        "accuracy": list(zip(marks, scores.round(5).tolist(), strict=True)),
    }


def processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.machine()


def environment(world: World, device: torch.device, bf16: bool, route: str) -> dict[str, Any]:
    packages = {name: version(name) for name in ("torch", "numpy", "scipy", "mpi4py", "cvxpy")}
    library, release = world.mpi.get_vendor()
    return {
        "ranks": world.size,
        "threads": torch.get_num_threads(),
        "processor": processor(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "precision": "bf16" if bf16 else "fp32",
        "reduction": route,
        "versions": {
            "aclmpi": VERSION,
            "python": platform.python_version(),
            "mpi": f"{library} {'.'.join(map(str, release))}",
            **packages,
        },
    }
