"""What the benchmarks share: runs in scratch folders, interleaved timing, and Markdown tables."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from aclmpi.app.console import Console
from aclmpi.app.running import run as flow
from aclmpi.config import load_config
from aclmpi.distributed.launch import launcher
from aclmpi.distributed.signals import StopRequests
from aclmpi.distributed.world import World
from aclmpi.storage.stored import StoredRun
from aclmpi.tasks.classification import Classification
from aclmpi.tasks.gains import paired_gains
from aclmpi.tasks.scores import Scores

mean_and_spread = Classification([0, 1]).metrics[0].spread
CONFIGS = Path(__file__).parent.parent / "configs"
ENVIRONMENT = dict(os.environ)  # before MPI starts in this process, and adds variables of its own


def run(config: str | Mapping[str, Any], *overrides: str) -> dict[str, Any]:
    """The results of a shipped config or a mapping, with each method's gains over `local`."""
    with tempfile.TemporaryDirectory() as scratch:
        results = run_in(out := Path(scratch, "run"), config, *overrides)
        return results | World().on_root(lambda: _gains(Scores(StoredRun(out))))


def run_in(out: Path, config: str | Mapping[str, Any], *overrides: str) -> dict[str, Any]:
    """Goes on from what `out` has, and draws no report."""
    source = CONFIGS / f"{config}.yaml" if isinstance(config, str) else config
    loaded = load_config(source, overrides)
    return flow.run(
        loaded, out, resume=True, world=World(), console=Console.silent(), stop=StopRequests()
    )


def run_on(count: int, threads: int, config: str, *overrides: str) -> dict[str, Any]:
    """Collective: the results of a shipped config on the first `count` ranks. The rest sleep."""
    world, results = World(), {}
    os.environ["OMP_NUM_THREADS"] = str(threads)
    with tempfile.TemporaryDirectory() as scratch, world.first(count) as ranks:
        if ranks:
            loaded = load_config(CONFIGS / f"{config}.yaml", overrides)
            results = flow.run(
                loaded,
                Path(scratch, "run"),
                resume=False,
                world=ranks,
                console=Console.silent(),
                stop=StopRequests(),
            )
    return world.broadcast(results)


def command(
    ranks: int,
    *arguments: object,
    launcher: str = "mpirun",
    variables: Mapping[str, str] | None = None,
) -> tuple[dict[str, Any], int]:
    """An aclmpi command's results with one thread a rank, and its largest rank's peak bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        words = [
            launcher,
            "-n",
            ranks,
            sys.executable,
            "-m",
            "aclmpi",
            *arguments,
            "--out",
            f"{scratch}/run",
        ]
        environment = {**ENVIRONMENT, "OMP_NUM_THREADS": "1", **(variables or {})}
        peak = measured(
            subprocess.Popen(list(map(str, words)), env=environment, stdout=subprocess.DEVNULL)
        )
        return json.loads(Path(scratch, "run/results.json").read_text()), peak


def training_seconds(results: dict[str, Any]) -> float:
    """From the end of planning to the last stored model."""
    return sum(results["seconds"][phase] for phase in ("train", "evaluate", "store"))


def _gains(scores: Scores) -> dict[str, Any]:
    methods = scores.run.methods if "local" in scores.run.methods else ()
    alone = scores.records("local") if methods else None
    return {
        "gains": {
            m: paired_gains(scores.first, scores.records(m), alone, scores.tests) for m in methods
        }
    }


def measured(process: subprocess.Popen) -> int:
    """Waits for success. Returns the peak resident bytes of the largest process that it ran."""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{process.args} failed")
    return usage.ru_maxrss * 1024


def race(
    steps: Mapping[str, Callable[[], object]], rounds: int = 7, repeats: int = 5
) -> dict[str, float]:
    """Median seconds a call. The contestants take turns, so drift affects them alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()
            began = time.perf_counter()
            for _ in range(repeats):
                step()
            times[name].append((time.perf_counter() - began) / repeats)
    return {name: statistics.median(found) for name, found in times.items()}


def say(text: str) -> None:
    if (launcher() or ("", 1, 0))[2] == 0:
        print(text, flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as it arrives."""
    say("| " + " | ".join(headers) + " |\n" + "|---" * len(headers) + "|")
    for row in rows:
        say("| " + " | ".join(map(str, row)) + " |")
    say("")
