"""What a person sees while a job runs: notes, progress bars and tables."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import rich.box
import rich.console
import rich.progress
import rich.table

from aclmpi.reports.table import Table
from aclmpi.text import printable

# How often progress is printed where it cannot be redrawn.
LOG_SECONDS = 30.0
NOTEBOOK_SECONDS = 3.0

# In characters.
LOG_WIDTH = 100
LABEL_WIDTH = 26
BAR_WIDTH = 20

# Takes the key of a progress bar, and the share of its work that is done.
Advance = Callable[[str, float], None]


class Console:
    """Prints for a person. It is silent unless `active`, which it is on rank 0 of a command."""

    def __init__(self, active: bool, *, in_notebook: bool = False) -> None:
        self._active = active
        self._can_redraw = active and not in_notebook and _output_reaches_terminal()
        self._log_seconds = NOTEBOOK_SECONDS if in_notebook else LOG_SECONDS
        self._out = rich.console.Console(
            quiet=not active,
            force_terminal=self._can_redraw,
            width=None if self._can_redraw else LOG_WIDTH,
            force_jupyter=False,
            markup=False,
            emoji=False,
            highlight=False,
        )

    @classmethod
    def silent(cls) -> Self:
        """Return a console that prints nothing."""
        return cls(active=False)

    def say(self, text: str) -> None:
        """Print a line of text, with any control characters escaped."""
        self._out.print(printable(text), soft_wrap=True)

    def show_table(self, table: Table) -> None:
        """Print a table between blank lines, with its numbers aligned to the right."""
        if not self._active:
            return
        drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for number, header in enumerate(table.headers):
            numeric = _holds_numbers(header, table.column(number))
            drawn.add_column(header, justify="right" if numeric else "left", overflow="fold")
        for row in table.rows:
            drawn.add_row(*map(printable, row))

        with self._out.capture() as captured:
            self._out.print(drawn)
        text = "\n".join(line.rstrip() for line in captured.get().splitlines())
        print(f"\n{text}\n", flush=True)

    @contextmanager
    def progress(self, labels: dict[str, str]) -> Iterator[Advance]:
        """Show a progress bar for each of `labels`, and yield the function that advances them.

        A log cannot be redrawn, so it gets a line now and then, and one for each bar that ends.
        """
        if self._can_redraw:
            with _progress_bars(self._out, labels) as advance:
                yield advance
        else:
            yield _ProgressLog(self.say, labels, self._log_seconds).advance


def print_aside(text: str) -> None:
    """Print a line to standard error, on any rank. Standard output may be a file of predictions."""
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def _progress_bars(out: rich.console.Console, labels: dict[str, str]) -> Iterator[Advance]:
    """Draw bars that are redrawn in place."""
    bars = rich.progress.Progress(
        rich.progress.TextColumn(f"{{task.description:<{LABEL_WIDTH}}}"),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=out,
        auto_refresh=False,
    )
    with bars:
        bar_ids = {key: bars.add_task(label, total=1) for key, label in labels.items()}
        yield lambda key, done: bars.update(bar_ids[key], completed=done, refresh=True)


class _ProgressLog:
    """Prints progress as plain lines, `interval` seconds or more apart unless a bar ends."""

    def __init__(self, say: Callable[[str], None], labels: dict[str, str], interval: float) -> None:
        self._say = say
        self._labels = labels
        self._interval = interval
        self._began = time.monotonic()
        self._last_line = self._began

    def advance(self, key: str, done: float) -> None:
        now = time.monotonic()
        if done != 1 and now - self._last_line <= self._interval:
            return
        self._last_line = now
        label = self._labels[key].ljust(LABEL_WIDTH)
        bar = ("#" * int(BAR_WIDTH * done)).ljust(BAR_WIDTH)
        self._say(f"{label} [{bar}] {int(100 * done):3}% {now - self._began:5.1f} s")


def _holds_numbers(header: str, cells: list[str]) -> bool:
    """Return whether every cell of a column is blank or starts as a number does."""
    if header == "groups":  # it lists clients, whatever their names look like
        return False
    return all(cell[0] in "+-0123456789" for cell in cells if cell)


def _output_reaches_terminal() -> bool:
    """Return whether standard output ends at a terminal.

    MPICH's mpirun puts a pipe and its `hydra` helpers in between, so under a launcher it is the
    launcher's own output that counts.
    """
    process = os.getppid()
    try:
        while _process_name(process).startswith("hydra"):
            process = _parent_process(process)
        if _process_name(process).startswith(("mpirun", "mpiexec")):
            output = os.readlink(f"/proc/{process}/fd/1")
            return output.startswith(("/dev/pts/", "/dev/tty"))
    except OSError:  # as on a system without /proc
        pass
    return sys.stdout.isatty()


def _process_name(process: int) -> str:
    return Path(f"/proc/{process}/comm").read_text()


def _parent_process(process: int) -> int:
    """Return a process's parent, from a status line of the form "id (name) state parent ..."."""
    status = Path(f"/proc/{process}/stat").read_text()
    _, _, after_name = status.rpartition(")")
    _state, parent, *_ = after_name.split()
    return int(parent)
