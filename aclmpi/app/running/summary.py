"""results.json, and its parts."""

import contextlib
import platform
import re
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from aclmpi.app.running.preparation import Setup
from aclmpi.distributed.reducer import Reducer
from aclmpi.engine.jobs import Job
from aclmpi.engine.recording.progress import Outcome
from aclmpi.methods.partial.members import members_name
from aclmpi.storage.folder import RunFolder
from aclmpi.storage.stored import StoredRun
from aclmpi.version import VERSION


def grouping(groups: np.ndarray) -> dict[str, Any]:
    return {"groups": groups.tolist(), "models": int(groups.max()) + 1}


def curves(job: Job, outcome: Outcome, name: str) -> dict[str, list[tuple[int, float]]]:
    """(step, value) pairs of the training loss, and of the score that has this `name`."""
    losses = outcome.losses
    ends = job.curve_ends
    means = (losses / np.diff(ends)).round(5)
    return {
        "loss": list(zip(ends[1:].tolist(), means.tolist(), strict=True)),
        name: list(zip(job.marks, outcome.scores.round(5).tolist(), strict=True)),
    }


def processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.machine()


def duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.{int(seconds < 10)}f} s"


def finish(
    setup: Setup,
    folder: RunFolder,
    methods: dict[str, Any],
    seconds: dict[str, float],
    more: dict[str, Any],
) -> dict[str, Any]:
    """On rank 0: write results.json, and what follows it."""
    federation = setup.data.federation
    results = {"task": setup.data.task.name, "clients": federation.names, "methods": methods}
    results |= {"seconds": seconds, **more}
    if vault := setup.data.vault:
        results["privacy"] = vault.ledger.summary(len(federation.names))
    where = environment(setup.everyone.reducer, setup.architectures.bf16)
    folder.write("results.json", results | {"environment": where, "notes": federation.notes})
    tidy(folder)
    return folder.read("results.json")


def tidy(folder: RunFolder) -> None:
    """A resumed run repeats this, in case it was cut short."""
    (folder.path / "results.partial.json").unlink(missing_ok=True)
    shutil.rmtree(folder.path / "checkpoints", ignore_errors=True)
    run = StoredRun(folder.path)
    for method in run.methods:
        shutil.rmtree(folder.model_path(members_name(method), 0).parent, ignore_errors=True)


def ensure_report(folder: Path) -> None:
    from aclmpi.reports.pages import write_report

    if not (folder / "report.html").exists():
        write_report([StoredRun(folder)], folder / "report.html")


def environment(reducer: Reducer, bf16: bool) -> dict[str, Any]:
    world, device = reducer.world, reducer.device
    packages = {name: version(name) for name in ("torch", "numpy", "scipy", "mpi4py", "cvxpy")}
    library, release = world.mpi.get_vendor()
    return {
        "ranks": world.size,
        "threads": torch.get_num_threads(),
        "processor": processor(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "precision": "bf16" if bf16 else "fp32",
        "reduction": reducer.route,
        "versions": {
            "aclmpi": VERSION,
            "python": platform.python_version(),
            "mpi": f"{library} {'.'.join(map(str, release))}",
            **packages,
        },
    }
