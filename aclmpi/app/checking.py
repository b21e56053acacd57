"""`aclmpi check`: the data, client by client, and what looks like a mistake in it."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from aclmpi.app.console import Console, print_aside
from aclmpi.app.running.disclosures import store_disclosures
from aclmpi.app.running.own_data import open_source
from aclmpi.config import Config
from aclmpi.data.checking.check import DataCheck
from aclmpi.data.checking.findings import as_notes
from aclmpi.data.checking.sources import check_clients
from aclmpi.data.clients import LoadedClients
from aclmpi.data.loading import load_clients
from aclmpi.distributed.guarding import guarding_clients
from aclmpi.distributed.sealed import SealedWorld
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.plugins import Code
from aclmpi.reports import checks
from aclmpi.reports.pages import write_page
from aclmpi.storage import layout
from aclmpi.storage.claiming import claim_folder
from aclmpi.storage.folder import RunFolder
from aclmpi.storage.spreadsheet import write_csv
from aclmpi.tasks.registry import check_task


def check(config: Config, out: Path, world: World, console: Console) -> None:
    """Check a config's data, show the result, and write it to `out`. Every rank must call it."""
    if config.privacy:
        raise InputError(
            "'aclmpi check' does not go with 'privacy', since it shows exact summaries of each "
            "client. Have it run, without 'privacy' or with 'disclosure', by someone who may see "
            "those."
        )
    check_task(config.data)
    with claim_folder(out, resume=False, world=world) as folder, guarding_clients(config, world):
        reading_world = SealedWorld(world) if config.disclosure else world
        source, own = open_source(config, Code(), world)
        loaded = load_clients(source, config.seed, reading_world, own=own)
        for note in loaded.local_notes:
            print_aside(note)
        checked = check_clients(loaded, source, reading_world)
        store_disclosures(config, folder, world)
        world.on_root(partial(_write, checked, loaded, config, folder))
    if world.is_root:
        _show(checked, loaded, config, console)


def _write(checked: DataCheck, loaded: LoadedClients, config: Config, folder: RunFolder) -> None:
    header, rows = checks.whole_table(checked.overview)
    write_csv(folder.path / layout.CLIENTS, header, rows)
    page = checks.build_check_page(
        checked,
        title=folder.path.resolve().name,
        remarks=_remarks(checked, config, listed=checks.MAX_CLIENTS_ON_PAGE),
        notes=loaded.notes,
    )
    write_page("check.html", page, folder.path / layout.REPORT)
    results = {
        "task": loaded.task.name,
        "clients": loaded.names,
        "checks": [asdict(finding) for finding in checked.findings],
        "notes": loaded.notes,
    }
    folder.write(layout.RESULTS, results)


def _show(checked: DataCheck, loaded: LoadedClients, config: Config, console: Console) -> None:
    for line in as_notes(checked.findings, most=checks.MAX_FINDINGS_ON_PAGE):
        console.say(line)
    if not checked.findings:
        console.say(checks.NOTHING_FOUND)
    console.show_table(checks.terminal_table(checked))
    for line in [*_remarks(checked, config, listed=checks.MAX_CLIENTS_IN_TERMINAL), *loaded.notes]:
        console.say(line)


def _remarks(checked: DataCheck, config: Config, *, listed: int) -> list[str]:
    """Return what a reader of a table with up to `listed` clients should know of it."""
    remarks = [f"Rows are training and test rows together. {layout.CLIENTS} has the whole table."]
    clients = len(checked.overview.names)
    if clients > listed:
        remarks.append(
            f"Of {clients:,} clients, {listed} are listed: those with findings, and the largest."
        )
    remarks += checked.notes
    if config.data.about_source.dealt:
        remarks.append("Simulated clients differ by design, so they are not searched for mistakes.")
    if config.disclosure:
        remarks.append(
            f"Counts are rounded to multiples of {config.disclosure.min_count}, and what stands "
            "for fewer rows is left out."
        )
        if config.data.subject:
            remarks.append("Only each subject's first row is counted and checked.")
    return remarks
