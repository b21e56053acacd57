"""What each command does with its arguments. PyTorch loads only once they have been checked."""

import os
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from aclmpi import api
from aclmpi.config import load_config
from aclmpi.console import Console, printable
from aclmpi.errors import InputError, RunError, listing
from aclmpi.parallel.launch import find_mpirun
from aclmpi.parallel.world import World


def train_or_plan(args: Namespace, world: World, console: Console) -> None:
    config = world.on_root(partial(load_config, args.config, args.overrides))
    from aclmpi import experiment
    from aclmpi.results.folder import default_path

    resume = args.command == "run" and args.resume
    stem = args.config.stem + ("-plan" if args.command == "plan" else "")
    out = args.out or world.on_root(partial(default_path, stem, resume))
    if args.command == "run":
        results = experiment.run(config, out, resume, world, console, args.stop)
    else:
        results = experiment.plan(config, out, world, console)
    console.closing_table(results)
    console.say(f"Done in {results['seconds']['total']:.0f} s. Open {out / 'report.html'}")


def study(args: Namespace, world: World, console: Console) -> None:
    from aclmpi.study.definition import load_study
    from aclmpi.study.running import chosen, run_all

    found = world.on_root(partial(load_study, args.file, args.short, args.overrides))
    out, experiments = args.out or Path("runs", f"{args.file.stem}-study"), chosen(found, args.only)
    failures = run_all(experiments, args.seeds, out, world, console, args.stop)

    def show() -> None:
        from aclmpi.study.page import write_page

        tables = write_page(found, out, failures)
        for each in experiments:
            console.say(each.entry.title or each.name)
            for table in tables[each.name]:
                console.table(*table)
        console.say(f"Open {out / 'results.md'}")

    world.on_root(show)
    if failures:
        raise InputError("\n".join(f"{name}: {reason}" for name, reason in failures.items()))


def relaunch(args: Namespace, argv: list[str]) -> None:
    """Become an mpirun of this same command, with as many ranks as the study needs."""
    load_config(args.config, args.overrides)
    if (mpirun := find_mpirun()) is None:
        raise InputError(
            "There is no mpirun on PATH. Load your MPI module, or start this with srun."
        )
    os.execv(mpirun, [mpirun, "-n", str(args.ranks[-1]), sys.executable, "-m", "aclmpi", *argv])


def scale(args: Namespace, world: World, console: Console) -> None:
    config = world.on_root(partial(load_config, args.config, args.overrides))
    if args.ranks[-1] > world.size:
        raise InputError(
            f"--ranks goes up to {args.ranks[-1]}, and this job has {world.size}. "
            "Start more ranks, or start 'aclmpi scale' without a launcher."
        )
    from aclmpi.parallel.devices import usable_cores
    from aclmpi.results.folder import claimed, default_path
    from aclmpi.results.scaling_report import rows_of, table_of, write_study
    from aclmpi.scaling import study as measure

    out = args.out or world.on_root(partial(default_path, f"{args.config.stem}-scale", False))
    _, cores = world.on_this_host(usable_cores())
    if any(world.allgather(len(cores) > len(set().union(*cores)))):
        console.say("A host has more ranks than cores, so the larger counts will look slow.")
    with claimed(out, False, world):
        found = measure(config, args.ranks, args.steps, world, console)
        world.on_root(lambda: write_study(rows_of(found.points), out))
    if world.is_root:
        console.say(
            f"Timed: a step of {found.models} model(s) of {found.method}, "
            f"{found.threads} thread(s) a rank."
        )
        console.table(*table_of(rows_of(found.points)))
        if found.network:
            console.say(
                f"Projections assume {1e6 * found.network.latency:.0f} µs a hop and "
                f"{found.network.bandwidth / 1e9:.2f} GB/s, as measured between these ranks."
            )
        console.say(f"Saved scaling.csv and scaling.png in {out}")


def doctor(args: Namespace, world: World, console: Console) -> None:
    from aclmpi.doctor import examine

    findings = examine(world)
    for finding in findings:
        console.say(f"{finding.level:<8}{finding.topic:<13}{finding.text}")
        if finding.fix:
            console.say(f"{'':<21}{finding.fix}")
    if problems := [finding.topic for finding in findings if finding.level == "problem"]:
        raise RunError(f"Found a problem with: {listing(problems)}. Each fix is given above.")


def predict(args: Namespace, console: Console) -> None:
    from aclmpi import prediction
    from aclmpi.results.spreadsheet import write_csv, write_rows
    from aclmpi.results.stored import StoredRun

    if args.out and args.out.exists() and not (args.out.is_file() and args.out.stat().st_size == 0):
        raise InputError(f"{args.out} exists. Remove it, or choose another --out.")
    run = StoredRun(args.run)
    found, kind = prediction.predict(run, args.input, args.client, args.method)
    for note in found.notes:
        print(printable(note), file=sys.stderr)
    if args.out:
        write_csv(args.out, *prediction.as_rows(found, kind))
        console.say(
            f"Saved {len(found.ids):,} predictions of {run.method(args.method)} in {args.out}"
        )
    else:
        write_rows(sys.stdout, *prediction.as_rows(found, kind))


def join(args: Namespace, console: Console) -> None:
    from aclmpi.results.stored import StoredRun

    placed, run = api.join(args.run, args.input, args.client), StoredRun(args.run)
    for note in placed["notes"]:
        console.say(note)
    for method, number in placed["models"].items():
        groups, row = run.methods[method]["groups"], sorted(placed["divergences"][method])
        members = [name for name, group in zip(run.clients, groups, strict=True) if group == number]
        why = f" (divergence {row[0]:.3f}; next best {row[1]:.3f})" if len(row) > 1 else ""
        console.say(
            f"{method}: '{placed['client']}' gets model {number}, of {listing(members)}{why}."
        )
    console.say("Its own data did not shape the model. 'aclmpi predict' now knows its name.")


def report(args: Namespace, console: Console) -> None:
    from aclmpi.results.report import comparison, write_report
    from aclmpi.results.stored import StoredRun

    runs = [StoredRun(path) for path in args.runs]
    out = args.out or (runs[0].path / "report.html" if len(runs) == 1 else Path("comparison.html"))
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out is {out}, and a report is a web page. End the name in .html.")
    write_report(runs, out)
    if len(runs) == 1:
        console.closing_table(runs[0].results)
    else:
        page = comparison(runs)
        rows = [[s["name"], str(len(s["runs"])), *s["cells"]] for s in page["settings"]]
        console.table(["runs", "seeds", *page["methods"]], rows)
    console.say(f"Open {out}")


ON_ALL_RANKS = {
    "run": train_or_plan,
    "plan": train_or_plan,
    "study": study,
    "scale": scale,
    "doctor": doctor,
}
IN_ONE_PROCESS = {"predict": predict, "join": join, "report": report}
