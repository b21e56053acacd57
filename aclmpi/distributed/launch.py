"""The launcher that started this process, and whether it and the MPI library understood
each other."""

import os
import shutil
import sys
from typing import NamedTuple

from aclmpi.errors import InputError

# Where many ranks end the job for one reason, the others wait so long for rank 0 to do it, so
# that the message appears once.
ROOT_HEAD_START = 1.5
# A launcher drops output that it has not forwarded yet, so a rank waits so long before it exits.
FORWARDING_SECONDS = 0.1


class Launch(NamedTuple):
    """What a launcher told this process."""

    name: str
    processes: int
    rank: int


def launcher() -> Launch | None:
    """Return what the launcher's environment variables say, or None if there is no launcher."""
    if _is_set("OMPI_COMM_WORLD_SIZE"):
        return _read("Open MPI's mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")
    if _is_set("MPI_LOCALNRANKS"):
        size_variable = "PMI_SIZE" if _is_set("PMI_SIZE") else "MPI_LOCALNRANKS"
        return _read("MPICH's mpirun", size_variable, "PMI_RANK")
    if _is_set("SLURM_STEP_NUM_TASKS") and not _is_typed_into_srun_shell():
        return _read("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID")
    return None


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").isdigit()


def _read(name: str, size_variable: str, rank_variable: str) -> Launch:
    return Launch(name, int(os.environ[size_variable]), int(os.environ.get(rank_variable, "0")))


def _is_typed_into_srun_shell() -> bool:
    """Return whether this is a command in `srun --pty bash`, which runs once for any task count.

    A step that such a shell starts inherits its variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def check_launch(world_size: int, library: str) -> None:
    """Refuse N worlds of size 1, which would each do the whole job into one folder."""
    launch = launcher()
    if world_size > 1 or launch is None or launch.processes == 1:
        return
    if launch.name != "srun":
        fix = f"Use the mpirun that came with {library}, or set MPI4PY_LIBMPI to the other library"
    elif library == "Open MPI":
        fix = "Use 'srun --mpi=pmix'"
    else:
        fix = "Use 'srun --mpi=pmi2'; Cray's and Intel's MPI need your site's setting instead"
    raise InputError(
        f"{launch.name} started {launch.processes} processes, but {library} sees each as a world "
        f"of size 1. {fix}."
    )


def find_mpirun(beside_python: bool = True) -> str | None:
    """Return the path of the mpirun that belongs to the library that mpi4py will load.

    That is this virtual environment's, unless a variable of mpi4py's names another library.
    """
    folders = [os.environ.get("PATH", "")]
    if beside_python:
        library_is_named = "MPI4PY_LIBMPI" in os.environ or "MPI4PY_MPIABI" in os.environ
        place = len(folders) if library_is_named else 0
        folders.insert(place, os.path.dirname(sys.executable))
    path = os.pathsep.join(folders)
    return shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path)
