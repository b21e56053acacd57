"""What each command does with its arguments. PyTorch loads only once they have been checked."""

import os
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from aclmpi.app.console import Console
from aclmpi.config import load_config
from aclmpi.distributed.launch import find_mpirun
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, RunError, listing
from aclmpi.text import printable


def run(args: Namespace, world: World, console: Console) -> None:
    config = world.on_root(partial(load_config, args.config, args.overrides))
    from aclmpi.app.running.run import run
    from aclmpi.storage.folder import default_path

    out = args.out or world.on_root(partial(default_path, args.config.stem, args.resume))
    results = run(config, out, args.resume, world, console, args.stop)
    world.on_root(partial(_show, out, console))
    console.say(f"Done in {results['seconds']['total']:.0f} s. Open {out / 'report.html'}")


def plan(args: Namespace, world: World, console: Console) -> None:
    config = world.on_root(partial(load_config, args.config, args.overrides))
    from aclmpi.app.estimating.plan import plan, show_estimate
    from aclmpi.storage.folder import default_path

    out = args.out or world.on_root(partial(default_path, f"{args.config.stem}-plan", False))
    results = plan(config, out, world, console)
    world.on_root(partial(_show, out, console))
    if "estimate" in results:
        show_estimate(results, [str(args.config), *args.overrides], console)
    console.say(f"Planned in {results['seconds']['total']:.0f} s. Open {out / 'report.html'}")


def _show(out: Path, console: Console) -> None:
    from aclmpi.app.running.summary import ensure_report
    from aclmpi.reports.closing import closing_table
    from aclmpi.reports.guarantee import guarantee
    from aclmpi.storage.stored import StoredRun

    ensure_report(out)
    console.table(*closing_table(stored := StoredRun(out)))
    for line in guarantee(stored):
        console.say(line)


def study(args: Namespace, world: World, console: Console) -> None:
    from aclmpi.app.study.definition import load_study
    from aclmpi.app.study.running import chosen, run_all

    found = world.on_root(partial(load_study, args.file, args.short, args.overrides))
    out, experiments = args.out or Path("runs", f"{args.file.stem}-study"), chosen(found, args.only)
    failures = run_all(experiments, args.seeds, out, world, console, args.stop)

    def show() -> None:
        from aclmpi.app.study.page import write_page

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
    from aclmpi.app.estimating.scale import study as measure
    from aclmpi.distributed.devices import usable_cores
    from aclmpi.reports.scaling import rows_of, table_of, write_study
    from aclmpi.storage.folder import claim_folder, default_path

    out = args.out or world.on_root(partial(default_path, f"{args.config.stem}-scale", False))
    _, cores = world.on_this_host(usable_cores())
    if any(world.allgather(len(cores) > len(set().union(*cores)))):
        console.say("A host has more ranks than cores, so the larger counts will look slow.")
    with claim_folder(out, False, world):
        found = measure(config, args.ranks, args.steps, out, world, console)
        world.on_root(lambda: write_study(rows_of(found.points), out))
    if world.is_root:
        console.say(
            f"Training {listing(config.methods, 20)}, with {found.threads} thread(s) a rank:"
        )
        console.table(*table_of(rows_of(found.points)))
        if found.network:
            console.say(
                f"Projections stop where more ranks would be idle. They assume "
                f"{1e6 * found.network.latency:.0f} µs a hop and "
                f"{found.network.bandwidth / 1e9:.2f} GB/s, as measured between these ranks."
            )
        console.say(f"Saved scaling.csv and scaling.png in {out}")


def doctor(args: Namespace, world: World, console: Console) -> None:
    from aclmpi.app.doctor import examine

    findings = examine(world)
    for finding in findings:
        console.say(f"{finding.level:<8}{finding.topic:<13}{finding.text}")
        if finding.fix:
            console.say(f"{'':<21}{finding.fix}")
    if problems := [finding.topic for finding in findings if finding.level == "problem"]:
        raise RunError(f"Found a problem with: {listing(problems)}. Each fix is given above.")


def predict(args: Namespace, console: Console) -> None:
    from aclmpi.app.serving import predict as prediction
    from aclmpi.app.serving.models import Models
    from aclmpi.methods.registry import answering
    from aclmpi.storage.spreadsheet import print_rows, write_csv
    from aclmpi.storage.stored import StoredRun
    from aclmpi.tasks.predictions import as_table

    if args.out and args.out.is_file() and args.out.stat().st_size:
        raise InputError(f"{args.out} exists. Remove it, or choose another --out.")
    run = StoredRun(args.run)
    found = prediction.predict(
        Models(run, args.trust), args.input, args.client, args.method, args.at
    )
    for note in found.notes:
        print(printable(note), file=sys.stderr)
    if args.out:
        write_csv(args.out, *as_table(found))
        console.say(
            f"Saved {len(found.ids):,} predictions of {answering(run, args.method)} in {args.out}"
        )
    else:
        print_rows(*as_table(found))


def join(args: Namespace, console: Console) -> None:
    from aclmpi.app.serving.join import join
    from aclmpi.app.serving.models import Models
    from aclmpi.storage.stored import StoredRun

    run = StoredRun(args.run)
    placed = join(Models(run, args.trust), args.input, args.client)
    for note in placed["notes"]:
        console.say(note)
    for method, number in placed["models"].items():
        groups, row = run.methods[method]["groups"], sorted(placed["divergences"][method])
        members = [name for name, group in zip(run.clients, groups, strict=True) if group == number]
        why = f" (divergence {row[0]:.3f}; next best {row[1]:.3f})" if len(row) > 1 else ""
        console.say(
            f"{method}: '{placed['client']}' gets model {number}, of {listing(members)}{why}."
        )
    shaped = "Its own data did not shape the model."
    if placed["weights"]:
        shaped = f"Its data shaped only its own weights under {listing(placed['weights'])}."
    console.say(f"{shaped} 'aclmpi predict' now knows its name.")


def export(args: Namespace, console: Console) -> None:
    from aclmpi.app.serving.export.model import export
    from aclmpi.app.serving.models import Models
    from aclmpi.storage.stored import StoredRun

    console.say(
        export(Models(StoredRun(args.run), args.trust), args.file, args.client, args.method)
    )


def report(args: Namespace, console: Console) -> None:
    from aclmpi.reports.comparison import comparison
    from aclmpi.reports.pages import write_report
    from aclmpi.storage.stored import StoredRun

    runs = [StoredRun(path) for path in args.runs]
    out = args.out or (runs[0].path / "report.html" if len(runs) == 1 else Path("comparison.html"))
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out is {out}, and a report is a web page. End the name in .html.")
    write_report(runs, out)
    if len(runs) == 1:
        _show(runs[0].path, console)
    else:
        page = comparison(runs)
        rows = [[s["name"], str(len(s["runs"])), *s["cells"]] for s in page["settings"]]
        console.table(["runs", "seeds", *page["methods"]], rows)
    console.say(f"Open {out}")


ON_ALL_RANKS = {
    "run": run,
    "plan": plan,
    "study": study,
    "scale": scale,
    "doctor": doctor,
}
IN_ONE_PROCESS = {"predict": predict, "join": join, "export": export, "report": report}
