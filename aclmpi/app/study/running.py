"""Carrying out a study's runs, each from where it was left."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aclmpi.app.console import Console, print_aside
from aclmpi.app.running.run import run
from aclmpi.app.running.summary import ensure_report
from aclmpi.app.study.definition import Experiment, Study
from aclmpi.app.study.findings import settings_changes
from aclmpi.config import Config
from aclmpi.distributed.guard import guard
from aclmpi.distributed.signals import StopRequests
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, LocalError, listing, suggest
from aclmpi.storage import layout
from aclmpi.storage.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class _Trial:
    """One run of a study: an arm of an experiment, at one seed."""

    experiment: str
    config: Config
    folder: Path  # below the study's


def select_experiments(study: Study, only: Sequence[str]) -> list[Experiment]:
    """Return the experiments that `--only` names, in the study's order; or all, without it."""
    if not only:
        return study.experiments
    names = [experiment.name for experiment in study.experiments]
    for name in only:
        if name not in names:
            raise InputError(f"--only: {study.path} has no '{name}'. {suggest(name, names)}")
    return [experiment for experiment in study.experiments if experiment.name in only]


def run_experiments(
    experiments: list[Experiment],
    out: Path,
    *,
    seeds: int,
    world: World,
    console: Console,
    stop: StopRequests,
) -> dict[str, str]:
    """Run every arm at `seeds` seeds below `out`, and return the mistakes that it met.

    A mistake in one experiment, such as missing data, leaves the others to run. Its message is
    returned under the experiment's name. Every rank must call it.
    """
    trials = _list_trials(experiments, seeds)
    world.on_root(lambda: _check_stored_runs(trials, out))
    finished = world.on_root(lambda: [_is_finished(trial, out) for trial in trials])

    failures: dict[str, str] = {}
    for number, (trial, is_finished) in enumerate(zip(trials, finished, strict=True), start=1):
        if trial.experiment in failures:
            continue
        heading = f"[{number}/{len(trials)}] {trial.folder}"
        console.say(f"{heading} is done." if is_finished else heading)

        # A finished run is only checked against its data, which may have changed.
        run_console = Console.silent() if is_finished else console
        folder = out / trial.folder
        try:
            with guard(world):
                run(trial.config, folder, resume=True, world=world, console=run_console, stop=stop)
                world.on_root(partial(ensure_report, folder))
        except LocalError as error:  # whose text may be printed here, but not stored
            print_aside(f"{trial.experiment}: {error}")
            failures[trial.experiment] = str(error.withheld())
        except InputError as error:
            failures[trial.experiment] = str(error)
            console.say(f"{trial.experiment} stops here; the reason is at the end.")
    return failures


def _list_trials(experiments: list[Experiment], seeds: int) -> list[_Trial]:
    """Return the runs seed by seed, so that a study that is cut short has every row."""
    trials = []
    for offset in range(seeds):
        for experiment in experiments:
            for arm in experiment.arms:
                seed = arm.config.seed + offset
                config, folder = arm.config_at(seed), arm.folder_at(seed)
                trials.append(_Trial(experiment=experiment.name, config=config, folder=folder))
    return trials


def _check_stored_runs(trials: list[_Trial], out: Path) -> None:
    """Refuse, before any work, a folder that holds a run of other settings."""
    for trial in trials:
        folder = RunFolder(out / trial.folder)
        changes = settings_changes(folder, trial.config)
        if changes:
            raise InputError(
                f"{folder.path} holds another run: {listing(changes)}. Undo the change, "
                "delete that folder, or choose another --out."
            )


def _is_finished(trial: _Trial, out: Path) -> bool:
    return RunFolder(out / trial.folder).has(layout.RESULTS)
