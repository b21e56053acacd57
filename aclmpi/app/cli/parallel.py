"""The commands that every rank of an MPI job runs: run, plan, study, scale and doctor.

Each imports its work only once its config has been checked, so that a mistake is reported
before PyTorch loads.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from aclmpi.app.cli.serial import show_run
from aclmpi.app.console import Console
from aclmpi.config import Config, load_config
from aclmpi.distributed.launch import find_mpirun, launcher
from aclmpi.distributed.signals import StopRequests
from aclmpi.distributed.world import World
from aclmpi.errors import LONG_LISTING, InputError, RunError, listing

if TYPE_CHECKING:
    from aclmpi.app.study.definition import Experiment, Study

# The columns of `doctor`'s output, in characters.
LEVEL_WIDTH = 8
TOPIC_WIDTH = 13


@dataclass(frozen=True, kw_only=True)
class CommandContext:
    """What a command gets beside its arguments."""

    world: World
    console: Console  # silent on all ranks but the first
    stop: StopRequests  # which hears signals only during the RESUMABLE commands


def check_command(args: Namespace, context: CommandContext) -> None:
    """Show a config's data client by client, with what looks like a mistake. Train nothing."""
    world, console = context.world, context.console
    config = _load_config(args, world)

    from aclmpi.app.checking import check

    out = args.out or _default_folder(f"{args.config.stem}-check", world)
    check(config, out, world, console)
    console.say(f"Open {out / 'report.html'}")


def run_command(args: Namespace, context: CommandContext) -> None:
    """Plan, train and score a config, and show how each method did."""
    world, console = context.world, context.console
    config = _load_config(args, world)

    from aclmpi.app.running.diverging import raise_if_any_diverged
    from aclmpi.app.running.run import run

    resume = args.resume or args.add
    out = args.out or _default_folder(args.config.stem, world, resume=resume)
    results = run(
        config, out, resume=resume, add=args.add, world=world, console=console, stop=context.stop
    )
    world.on_root(lambda: show_run(out, console))
    console.say(f"Done in {results['seconds']['total']:.0f} s. Open {out / 'report.html'}")
    world.on_root(lambda: raise_if_any_diverged(out))


def plan_command(args: Namespace, context: CommandContext) -> None:
    """Find a config's groups without training, and show what training would take."""
    world, console = context.world, context.console
    config = _load_config(args, world)

    from aclmpi.app.estimating.advice import show_estimate
    from aclmpi.app.estimating.plan import plan

    out = args.out or _default_folder(f"{args.config.stem}-plan", world)
    results = plan(config, out, world, console)
    world.on_root(lambda: show_run(out, console))
    if "estimate" in results:
        show_estimate(results, [str(args.config), *args.overrides], console)
    console.say(f"Planned in {results['seconds']['total']:.0f} s. Open {out / 'report.html'}")


def validate_command(args: Namespace, context: CommandContext) -> None:
    """Cross-validate a config, and show what to expect of each method at a new client."""
    world, console = context.world, context.console
    config = _load_config(args, world)

    from aclmpi.app.validating.validate import validate

    out = args.out or _default_folder(f"{args.config.stem}-by-{args.by}", world, resume=args.resume)
    results = validate(
        config,
        out,
        by=args.by,
        folds=args.folds,
        resume=args.resume,
        world=world,
        console=console,
        stop=context.stop,
    )
    world.on_root(lambda: show_run(out, console))
    console.say(f"Done in {results['seconds']['total']:.0f} s. Open {out / 'report.html'}")


def study_command(args: Namespace, context: CommandContext) -> None:
    """Run a study's experiments over seeds, and write and show their tables."""
    from aclmpi.app.study.definition import load_study
    from aclmpi.app.study.running import run_experiments, select_experiments

    world, console = context.world, context.console
    study = world.on_root(lambda: load_study(args.file, short=args.short, overrides=args.overrides))
    experiments = select_experiments(study, args.only)
    out = args.out or Path("runs", f"{args.file.stem}-study")
    failures = run_experiments(
        experiments, out, seeds=args.seeds, world=world, console=console, stop=context.stop
    )
    world.on_root(
        lambda: _report_study(study, experiments, out, failures, console, seeds=args.seeds)
    )
    if failures:
        raise InputError("\n".join(f"{name}: {reason}" for name, reason in failures.items()))


def _report_study(
    study: "Study",
    experiments: list["Experiment"],
    out: Path,
    failures: dict[str, str],
    console: Console,
    *,
    seeds: int,
) -> None:
    """Write the page of the whole study, and show the tables of these `experiments`."""
    from aclmpi.app.study.page import write_study_page

    tables = write_study_page(study, out, failures, seeds=seeds)
    for experiment in experiments:
        console.say(experiment.title)
        for table in tables[experiment.name]:
            console.show_table(table)
    console.say(f"Open {out / 'results.md'}")


def scale_command(args: Namespace, context: CommandContext) -> None:
    """Time a config's training on several rank counts, and project it to more."""
    world, console = context.world, context.console
    config = _load_config(args, world)
    if max(args.ranks) > world.size:
        raise InputError(
            f"--ranks goes up to {max(args.ranks)}, and this job has {world.size}. "
            "Start more ranks, or start 'aclmpi scale' without a launcher."
        )

    from aclmpi.app.estimating.scale import measure_scaling
    from aclmpi.reports.scaling import scaling_rows, scaling_table, write_scaling_files
    from aclmpi.storage.claiming import claim_folder

    out = args.out or _default_folder(f"{args.config.stem}-scale", world)
    _warn_if_ranks_outnumber_cores(world, console)
    with claim_folder(out, resume=False, world=world):
        scaling = measure_scaling(config, args.ranks, args.steps, out, world, console)
        world.on_root(lambda: write_scaling_files(scaling_rows(scaling.points), out))
    if not world.is_root:
        return

    methods = listing(config.methods, LONG_LISTING)
    console.say(f"Training {methods}, with {scaling.threads} thread(s) a rank:")
    console.show_table(scaling_table(scaling_rows(scaling.points)))
    if scaling.network:
        console.say(
            "Projections stop where more ranks would be idle. They assume "
            f"{1e6 * scaling.network.latency:.0f} µs a hop and "
            f"{scaling.network.bandwidth / 1e9:.2f} GB/s, as measured between these ranks."
        )
    console.say(f"Saved scaling.csv and scaling.png in {out}")


def _warn_if_ranks_outnumber_cores(world: World, console: Console) -> None:
    from aclmpi.distributed.devices import usable_cores

    _, cores_by_rank = world.on_this_host(usable_cores())
    host_cores = set().union(*cores_by_rank)
    crowded = len(cores_by_rank) > len(host_cores)
    if any(world.allgather(crowded)):
        console.say("A host has more ranks than cores, so the larger counts will look slow.")


def needs_own_mpirun(args: Namespace) -> bool:
    """Return whether this is a `scale` that wants several ranks, and has no launcher."""
    return args.command == "scale" and max(args.ranks) > 1 and launcher() is None


def restart_under_mpirun(args: Namespace, argv: Sequence[str]) -> NoReturn:
    """Replace this process by an mpirun of the same command, on as many ranks as it needs."""
    load_config(args.config, args.overrides)  # a mistake is reported before any rank starts
    mpirun = find_mpirun()
    if mpirun is None:
        raise InputError(
            "There is no mpirun on PATH. Load your MPI module, or start this with srun."
        )
    os.execv(mpirun, [mpirun, "-n", str(max(args.ranks)), sys.executable, "-m", "aclmpi", *argv])


def doctor_command(args: Namespace, context: CommandContext) -> None:
    """Show what this installation has, and fail if anything would stop a job."""
    from aclmpi.app.doctor import examine

    findings = examine(context.world)
    for finding in findings:
        heading = finding.level.ljust(LEVEL_WIDTH) + finding.topic.ljust(TOPIC_WIDTH)
        context.console.say(heading + finding.text)
        if finding.fix:
            context.console.say(" " * len(heading) + finding.fix)

    problems = [finding.topic for finding in findings if finding.level == "problem"]
    if problems:
        raise RunError(f"Found a problem with: {listing(problems)}. Each fix is given above.")


def _load_config(args: Namespace, world: World) -> Config:
    """Read the config on rank 0, so that the other hosts need not see its file."""
    return world.on_root(lambda: load_config(args.config, args.overrides))


def _default_folder(stem: str, world: World, *, resume: bool = False) -> Path:
    """Return the folder under runs/ that rank 0 picks for a command without --out."""
    from aclmpi.storage.claiming import default_path

    return world.on_root(lambda: default_path(stem, resume=resume))


COMMANDS: dict[str, Callable[[Namespace, CommandContext], None]] = {
    "check": check_command,
    "run": run_command,
    "plan": plan_command,
    "validate": validate_command,
    "study": study_command,
    "scale": scale_command,
    "doctor": doctor_command,
}
# The commands that answer a signal by saving a checkpoint and stopping.
RESUMABLE = ("run", "validate", "study")
