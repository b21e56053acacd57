"""Kill a 2-rank job with SIGKILL at a random moment, resume it, and compare its models.

    python benchmarks/kill_and_resume.py [TRIALS]

It checkpoints at every step, and every other kill waits until a file is being written. Each
killed run is resumed twice: on 2 ranks, and a copy of it on 1.
"""

import contextlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import table
from safetensors.numpy import load_file

import aclmpi

CONFIG = {
    "data": {"source": "digits", "clients": 8, "shift": {"kind": "rotation", "groups": 2}},
    "methods": ["local", "centralized", "finetuned", "personalized", "auto", "fedrep"],
    "fed": {"rounds": 10, "share": 0.5, "epochs": 1},
    "train": {"steps": 30, "finetune_steps": 10, "checkpoint_seconds": 0},
}
RESUME = "import sys, aclmpi\nfor out in sys.argv[2:]: aclmpi.run(sys.argv[1], out, resume=True)"


def start(config: Path, out: Path) -> subprocess.Popen:
    """Returns once the job has begun to fill its folder."""
    command = ["mpirun", "-n", "2", sys.executable, "-m", "aclmpi", "run", config, "--out", out]
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (out / "run.json").exists() and job.poll() is None:
        time.sleep(0.005)
    return job


def difference(one: Path, other: Path) -> float:
    pairs = [(load_file(p), load_file(other / p.relative_to(one))) for p in one.glob("models/*/*")]
    return max(float(abs(a[key] - b[key]).max()) for a, b in pairs for key in a)


def main(scratch: Path, trials: int) -> None:
    (config := scratch / "config.yaml").write_text(json.dumps(CONFIG))
    job, began = start(config, scratch / "whole"), time.monotonic()
    while not (scratch / "whole/results.json").exists() and job.poll() is None:
        time.sleep(0.005)
    duration, rng, writing, killed = time.monotonic() - began, random.Random(0), 0, []
    job.wait()
    while len(killed) < trials:
        out = Path(tempfile.mkdtemp(dir=scratch), "run")
        job = start(config, out)
        ranks = psutil.Process(job.pid).children(recursive=True)
        time.sleep(rng.uniform(0, duration))
        while (
            len(killed) % 2 and not (out / "checkpoints/.partial").exists() and job.poll() is None
        ):
            pass
        for rank in reversed(ranks):
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        job.wait()
        if not (out / "results.json").exists():  # else the kill came too late to count
            writing += any(out.rglob("*.partial"))
            killed.append(out)
            shutil.copytree(out, out.with_name("copy"))
    subprocess.run(["mpirun", "-n", "2", sys.executable, "-c", RESUME, config, *killed], check=True)
    copies = [aclmpi.run(config, out.with_name("copy"), resume=True)["folder"] for out in killed]
    same = sum(difference(scratch / "whole", out) == 0 for out in killed)
    worst = max(difference(scratch / "whole", Path(copy)) for copy in copies)
    headers = ["Kills", "While writing", "Identical on 2 ranks", "Largest difference on 1 rank"]
    table(headers, [[trials, writing, f"{same} of {trials}", f"{worst:.1e}"]])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), int(sys.argv[1]) if len(sys.argv) > 1 else 20)
