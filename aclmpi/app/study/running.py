"""Carrying out a study's runs, each from where it was left."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from aclmpi.app.console import Console
from aclmpi.app.running.run import run
from aclmpi.app.running.summary import ensure_report
from aclmpi.app.study.definition import Experiment, Study
from aclmpi.app.study.findings import other_settings
from aclmpi.distributed.guard import guard
from aclmpi.distributed.signals import StopRequests
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing, suggest
from aclmpi.storage.folder import RunFolder


def chosen(study: Study, only: Sequence[str]) -> list[Experiment]:
    names = [experiment.name for experiment in study.experiments]
    for name in only:
        if name not in names:
            raise InputError(f"--only: {study.path} has no '{name}'. {suggest(name, names)}")
    return [e for e in study.experiments if e.name in only or not only]


def run_all(
    experiments: list[Experiment],
    seeds: int,
    out: Path,
    world: World,
    console: Console,
    stop: StopRequests,
) -> dict[str, str]:
    """Collective. Seed by seed, so that a study that is cut short has every row.

    A mistake in one experiment, such as missing data, leaves the others to run. Returns those
    mistakes by experiment.
    """
    runs = [(e.name, *arm.run(s)) for s in range(seeds) for e in experiments for arm in e.arms]

    def finished() -> list[bool]:
        folders = [RunFolder(out / folder) for *_, folder in runs]
        for (_, config, _), folder in zip(runs, folders, strict=True):
            if changes := other_settings(folder, config):
                raise InputError(
                    f"{folder.path} holds another run: {listing(changes)}. Undo the change, "
                    "delete that folder, or choose another --out."
                )
        return [folder.has("results.json") for folder in folders]

    done, failures = world.on_root(finished), {}
    for number, (name, config, folder) in enumerate(runs):
        if name in failures:
            continue
        console.say(f"[{number + 1}/{len(runs)}] {folder}{' is done.' * done[number]}")
        try:
            with guard(world):
                # A finished run is only checked against its data, which may have changed.
                voice = Console(False) if done[number] else console
                run(config, out / folder, True, world, voice, stop)
                world.on_root(partial(ensure_report, out / folder))
        except InputError as error:
            failures[name] = str(error)
            console.say(f"{name} stops here; the reason is at the end.")
    return failures
