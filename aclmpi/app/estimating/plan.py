"""`aclmpi plan`: the groups and weights, and what training them would take."""

import math
import resource
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from aclmpi.app.console import Console
from aclmpi.app.estimating.projection import (
    MAX_RANKS,
    MEASURING_SECONDS,
    Projection,
    doublings,
    measure_disk,
    project,
)
from aclmpi.app.running import summary
from aclmpi.app.running.preparation import Request, Setup, prepare_run
from aclmpi.app.running.run import Results, stored_plans
from aclmpi.config import Config
from aclmpi.distributed.world import World
from aclmpi.engine.scheduling.measuring import measure
from aclmpi.engine.scheduling.workload import Workload
from aclmpi.errors import InputError
from aclmpi.methods.checks import check_methods
from aclmpi.methods.registry import method_of
from aclmpi.storage.folder import claim_folder

# The recommended count is the fastest that uses its ranks at least this well.
MIN_EFFICIENCY = 0.7
# Margins in the request to Slurm. The job scripts are warned two minutes before their limit.
TIME_MARGIN, SPARE_MINUTES, MEMORY_MARGIN = 1.5, 5, 1.5


def plan(config: Config, out: Path, world: World, console: Console) -> Results:
    check_methods(config)
    for name in config.methods:
        if method_of(name).groups_from_training:
            raise InputError(
                f"{name} finds its groups only by training. Use 'aclmpi run', or leave it out."
            )
    began = time.perf_counter()
    with (
        claim_folder(out, False, world) as folder,
        prepare_run(config, world, console, Request("plan", folder)) as setup,
    ):
        loaded = time.perf_counter()
        plans = stored_plans("plan", setup, folder, console)
        ended = time.perf_counter()
        seconds = {
            "total": ended - began,
            "load": loaded - began,
            "plan": ended - loaded,
            "train": 0.0,
        }
        methods = {method: summary.grouping(plan.groups) for method, plan in plans.items()}
        estimate = {}
        if not config.privacy:  # it would train on the examples, outside the budget
            estimate["estimate"] = _estimate(setup, setup.workload(plans), ended - began, out)
        return world.on_root(lambda: summary.finish(setup, folder, methods, seconds, estimate))


def _estimate(setup: Setup, workload: Workload, before: float, out: Path) -> dict[str, Any]:
    """Collective. Loading and planning are taken to last `before` on any number of ranks."""
    world, threads = setup.everyone.world, torch.get_num_threads()
    planned = _peak_bytes()
    costs = single = measure(workload, setup.data, setup.everyone, MAX_RANKS, MEASURING_SECONDS)
    on_gpu = setup.data.device.type == "cuda"
    if max(world.allgather(threads)) > 1 and not on_gpu:
        torch.set_num_threads(1)
        single = measure(workload, setup.data, setup.everyone, MAX_RANKS, MEASURING_SECONDS)
        torch.set_num_threads(threads)
    # Measuring has held the libraries, this rank's data, one model and its activations.
    federation = setup.data.federation
    own = federation.train.x.nbytes + federation.test.x.nbytes
    base, planned = map(
        max, zip(*world.allgather((_peak_bytes() - own, planned - own)), strict=True)
    )

    def row(found: Projection, threads: int) -> dict[str, Any]:
        ahead = found.forecast
        memory = max((base + ahead.data_bytes + ahead.model_bytes).max(), planned)
        return {
            "ranks": found.schedule.ranks,
            "threads": threads,
            "seconds": before + ahead.seconds,
            "memory_bytes": int(memory),
        }

    def work_out() -> dict[str, Any]:
        disk = measure_disk(out)
        first = project(workload, 1, single, disk)
        rows = [
            row(each, threads if on_gpu else 1)
            for each in (first, *doublings(workload, first, disk))
        ]
        efficient = [
            r for r in rows if MIN_EFFICIENCY * r["ranks"] * r["seconds"] <= rows[0]["seconds"]
        ]
        return {
            "as_launched": row(project(workload, world.size, costs, disk), threads),
            "by_ranks": rows,
            "recommended": efficient[-1],
            "network_measured": world.size > 1,
        }

    return world.on_root(work_out)


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def show_estimate(results: Results, arguments: Sequence[str], console: Console) -> None:
    """`arguments` are the config and its overrides."""
    estimate = results["estimate"]
    here, best, rows = (estimate[key] for key in ("as_launched", "recommended", "by_ranks"))
    console.say(
        f"A run launched like this ({here['ranks']} rank(s) of {here['threads']} thread(s)) should "
        f"take {summary.duration(here['seconds'])}, and {here['memory_bytes'] / 2**30:.1f} GiB a "
        f"rank. With {best['threads']} thread(s) a rank:"
    )
    speed_ups = [rows[0]["seconds"] / row["seconds"] for row in rows]
    console.table(
        ["ranks", "time", "speed-up", "efficiency", "GiB a rank"],
        [
            [
                str(row["ranks"]),
                summary.duration(row["seconds"]),
                f"{speed_up:.1f}",
                f"{speed_up / row['ranks']:.0%}",
                f"{row['memory_bytes'] / 2**30:.1f}",
            ]
            for row, speed_up in zip(rows, speed_ups, strict=True)
        ],
    )
    if not estimate["network_measured"]:
        console.say("That assumes a 10 Gbit/s network. Plan on 2 ranks or more to measure yours.")
    minutes = math.ceil(TIME_MARGIN * best["seconds"] / 60) + SPARE_MINUTES
    gibibytes = MEMORY_MARGIN * best["memory_bytes"] / 2**30
    if results["environment"]["device"] == "cpu":
        script, request = "cpu", [f"--ntasks={best['ranks']}"]
    else:  # as the script has it: four GPUs a node, and four cores a rank
        each, gibibytes = min(best["ranks"], 4), gibibytes / 4
        script, request = "gpu", [f"--nodes={-(-best['ranks'] // each)}"]
        request += [f"--ntasks-per-node={each}", f"--gres=gpu:{each}"]
    request += [
        f"--mem-per-cpu={math.ceil(gibibytes)}G",
        f"--time={minutes // 60:02}:{minutes % 60:02}:00",
    ]
    console.say(f"Recommended: {best['ranks']} rank{'s' * (best['ranks'] > 1)}.")
    console.say("    " + shlex.join(["sbatch", *request, f"jobs/{script}.sbatch", *arguments]))
