"""What a person sees while a job runs: notes, a progress bar and the closing table."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import rich.console
from rich import box, progress
from rich.table import Table

from aclmpi.text import printable

LOG_SECONDS, NOTEBOOK_SECONDS = 30.0, 3.0


def _watched() -> bool:
    """Whether output ends at a terminal. MPICH's mpirun puts a pipe in between."""
    process = os.getppid()
    try:
        while (name := Path(f"/proc/{process}/comm").read_text()).startswith("hydra"):
            process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
        if name.startswith(("mpirun", "mpiexec")):
            return os.readlink(f"/proc/{process}/fd/1").startswith(("/dev/pts/", "/dev/tty"))
    except OSError:
        pass
    return sys.stdout.isatty()


class Console:
    """Silent unless `active`, which is so on rank 0 of a command."""

    def __init__(self, active: bool, in_notebook: bool = False) -> None:
        self.live = active and not in_notebook and _watched()
        self.every = NOTEBOOK_SECONDS if in_notebook else LOG_SECONDS
        self.out = rich.console.Console(
            quiet=not active,
            force_terminal=self.live,
            width=None if self.live else 100,
            force_jupyter=False,
            markup=False,
            emoji=False,
            highlight=False,
        )

    def say(self, text: str) -> None:
        self.out.print(printable(text), soft_wrap=True)

    @contextmanager
    def progress(self, labels: dict[str, str]) -> Iterator[Callable[[str, float], None]]:
        """Yields a function that takes a key of `labels` and the share of it that is done.

        A log gets a line now and then instead of bars, and one for each that ends.
        """
        if self.live:
            columns = (
                progress.TextColumn("{task.description:<26}"),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
            )
            with progress.Progress(*columns, console=self.out, auto_refresh=False) as bars:
                tasks = {key: bars.add_task(label, total=1) for key, label in labels.items()}
                yield lambda key, done: bars.update(tasks[key], completed=done, refresh=True)
            return
        began = logged = time.monotonic()

        def log(key: str, done: float) -> None:
            nonlocal logged
            if done == 1 or time.monotonic() - logged > self.every:
                logged, bar = time.monotonic(), "#" * int(20 * done)
                self.say(
                    f"{labels[key]:<26} [{bar:<20}] {int(100 * done):3}% {logged - began:5.1f} s"
                )

        yield log

    def table(self, headers: list[str], rows: list[list[str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column, header in enumerate(headers):
            numeric = all(row[column][:1] in "+-0123456789" for row in rows) and header != "groups"
            table.add_column(header, justify="right" if numeric else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(printable, row))
        with self.out.capture() as captured:
            self.out.print(table)
        print_lines = "\n".join(line.rstrip() for line in captured.get().splitlines())
        if not self.out.quiet:
            print(f"\n{print_lines}\n", flush=True)
