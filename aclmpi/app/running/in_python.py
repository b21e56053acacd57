"""A run that Python starts: in this process, or in an MPI job of its own."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from aclmpi.app.console import Console
from aclmpi.app.running.objects import FRAME, as_file, plain
from aclmpi.config import load_config
from aclmpi.distributed.guard import guard
from aclmpi.distributed.launch import find_mpirun
from aclmpi.distributed.signals import stop_requests
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, RunError
from aclmpi.plugins import Code, blamed

Source = str | os.PathLike[str] | Mapping[str, Any]


def run_here(
    source: Source, out: Path | None, resume: bool, world: World, console: Console, report: bool
) -> dict[str, Any]:
    """Collective. The config is rank 0's; each rank uses its own objects and DataFrame."""
    objects: dict[str, Any] = {}
    with stop_requests() as stop, guard(world), ExitStack() as stack:
        from aclmpi.app.running.preparation import Request
        from aclmpi.app.running.run import run
        from aclmpi.app.running.summary import ensure_report
        from aclmpi.storage.folder import default_path

        config = world.on_root(partial(load_config, plain(source, objects)))
        stem = config.data.source if isinstance(source, Mapping) else Path(source).stem
        folder = world.on_root(lambda: out or default_path(stem, resume))
        frame = None
        if FRAME in objects:
            if config.data.source != "table" or Path(config.data.path or "").name != FRAME:
                raise InputError("A DataFrame goes in data.path, with the column in data.label.")
            frame = stack.enter_context(as_file(objects.pop(FRAME)))
            data = config.data.model_copy(update={"path": Path(FRAME)})
            config = config.model_copy(update={"data": data})
        request = Request(code=Code(objects), frame=frame)
        results = run(config, folder, resume, world, console, stop, request)
        if report:
            world.on_root(partial(ensure_report, folder))
    return results | {"folder": str(folder)}


def run_on_ranks(source: Source, out: Path, ranks: int, watched: bool) -> None:
    """Functions and classes travel by value, so those of a notebook work too."""
    import cloudpickle

    if (mpirun := find_mpirun()) is None:
        raise InputError("There is no mpirun on PATH. Load your MPI module, or use ranks=1.")
    with tempfile.TemporaryDirectory(prefix="aclmpi-") as scratch:
        job, failure = Path(scratch, "job"), Path(scratch, "failure")
        with job.open("wb") as file, blamed("Sending the config to other ranks"):
            cloudpickle.dump((source, out, watched), file)
        command = [mpirun, "-n", str(ranks), sys.executable, "-m", __name__, scratch]
        # Python's copy of the environment lacks what MPI's start added to this process.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(p or os.getcwd() for p in sys.path)}
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        said = []
        with subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, text=True, **pipes
        ) as ran:
            try:
                for line in ran.stdout or ():
                    said.append(line)
                    print(line * watched, end="", flush=True)
            finally:
                if sys.exception():
                    ran.terminate()
        if failure.exists():
            raise (InputError if ran.returncode == 2 else RunError)(failure.read_text())
        if ran.returncode:
            raise RunError(f"The job on {ranks} ranks failed:\n{''.join(said[-40:])}")


def _rank(scratch: Path) -> int:
    source, out, watched = pickle.loads((scratch / "job").read_bytes())
    world = World()
    try:
        run_here(source, out, False, world, Console(watched and world.is_root, True), False)
    except RunError as error:
        if world.is_root if error.told_here is None else error.told_here:
            (scratch / "failure").write_text(str(error))
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(_rank(Path(sys.argv[1])))
