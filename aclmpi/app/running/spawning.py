"""A run that Python starts as an MPI job of its own. This module is also that job's program.

The caller and the ranks share a scratch folder. It takes the config to the ranks, and brings back
the message of a failure.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from aclmpi.app.console import Console
from aclmpi.app.running.in_python import ConfigSource, run_here
from aclmpi.distributed.launch import find_mpirun
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, RunError
from aclmpi.plugins import blamed

JOB_FILE = "job"
FAILURE_FILE = "failure"

# How much of its output the error of a crashed job quotes.
MAX_LINES_QUOTED = 40


def run_on_ranks(source: ConfigSource, out: Path, *, ranks: int, show_progress: bool) -> None:
    """Run a config into the folder `out` on a new job of `ranks` ranks, and wait for its end.

    Functions and classes travel by value, so those of a notebook work too.
    """
    import cloudpickle

    mpirun = find_mpirun()
    if mpirun is None:
        raise InputError("There is no mpirun on PATH. Load your MPI module, or use ranks=1.")

    with tempfile.TemporaryDirectory(prefix="aclmpi-") as scratch:
        job = {"source": source, "out": out, "show_progress": show_progress}
        with (
            Path(scratch, JOB_FILE).open("wb") as file,
            blamed("Sending the config to other ranks"),
        ):
            cloudpickle.dump(job, file)

        command = [mpirun, "-n", str(ranks), sys.executable, "-m", __name__, scratch]
        ended = _run_process(command, echo=show_progress)

        failure = Path(scratch, FAILURE_FILE)
        if failure.exists():
            kind = InputError if ended.exit_code == InputError.exit_code else RunError
            raise kind(failure.read_text())
        if ended.exit_code:
            last_lines = "".join(ended.lines[-MAX_LINES_QUOTED:])
            raise RunError(f"The job on {ranks} ranks failed:\n{last_lines}")


@dataclass(frozen=True)
class _EndedProcess:
    exit_code: int
    lines: list[str]  # of its output and its errors together


def _run_process(command: list[str], *, echo: bool) -> _EndedProcess:
    """Run a command that can import what this process can. An interruption here ends it too."""
    import_path = os.pathsep.join(folder or os.getcwd() for folder in sys.path)
    # Python's copy of the environment lacks what MPI's start added to this process.
    environment = os.environ | {"PYTHONPATH": import_path}
    lines = []
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                lines.append(line)
                if echo:
                    print(line, end="", flush=True)
        except BaseException:
            process.terminate()
            raise
    return _EndedProcess(process.returncode, lines)


def _run_as_rank(scratch: Path) -> int:
    """Do this rank's part of the job in `scratch`, and return its exit code."""
    job = pickle.loads((scratch / JOB_FILE).read_bytes())
    world = World()
    console = Console(active=job["show_progress"] and world.is_root, in_notebook=True)
    try:
        run_here(job["source"], job["out"], world=world, console=console)
    except RunError as error:
        reports_here = world.is_root if error.told_here is None else error.told_here
        if reports_here:
            (scratch / FAILURE_FILE).write_text(str(error))
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(_run_as_rank(Path(sys.argv[1])))
