"""What the benchmarks share: runs in scratch folders, interleaved timing, and Markdown tables."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import aclmpi
from aclmpi.config import load_config
from aclmpi.parallel.world import World

CONFIGS = Path(__file__).parent.parent / "configs"


def run(config: str | Mapping[str, Any], *overrides: str) -> dict[str, Any]:
    """The results of a shipped config, or of a mapping. Its folder is thrown away."""
    source = CONFIGS / f"{config}.yaml" if isinstance(config, str) else config
    settings = load_config(source, overrides).model_dump(mode="json", exclude_unset=True)
    with tempfile.TemporaryDirectory() as scratch:
        return aclmpi.run(settings, Path(scratch, "run"))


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


def percent(values: Sequence[float]) -> str:
    spread = f" ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * statistics.mean(values):.1f}{spread}"


def say(text: str) -> None:
    if World().is_root:
        print(text, flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as it arrives."""
    say("| " + " | ".join(headers) + " |\n" + "|---" * len(headers) + "|")
    for row in rows:
        say("| " + " | ".join(map(str, row)) + " |")
    say("")
