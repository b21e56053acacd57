"""Whether the launcher and the MPI library understood each other."""

import os
import shutil
import sys

from aclmpi.errors import InputError

# How each launcher tells a process the number of processes, and its own number.
LAUNCHERS = (
    ("Open MPI's mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("MPICH's mpirun", "MPI_LOCALNRANKS", "PMI_RANK"),
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


def launcher() -> tuple[str, int, int] | None:
    """The launcher that started this process, its process count, and this one's number."""
    for name, size, rank in LAUNCHERS:
        if name == "srun" and "SLURM_PTY_PORT" in os.environ and _has_terminal():
            continue  # a command typed into `srun --pty bash` runs once, whatever the task count
        if os.environ.get(size, "").isdigit():
            count = os.environ.get("PMI_SIZE", "") if size == "MPI_LOCALNRANKS" else ""
            return name, int(count or os.environ[size]), int(os.environ.get(rank, "0"))
    return None


def _has_terminal() -> bool:
    """A step that such a shell starts inherits its variables, but not its terminal."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def check_launch(world_size: int, library: str) -> None:
    """Refuse N worlds of size 1, which would each do the whole job into one folder."""
    name, count, _ = launcher() or ("", 1, 0)
    if world_size > 1 or count == 1:
        return
    if name == "srun":
        fix = f"Use 'srun --mpi={'pmix' if library == 'Open MPI' else 'pmi2'}'"
        if library != "Open MPI":
            fix += "; Cray's and Intel's MPI need your site's setting instead"
    else:
        fix = f"Use the mpirun that came with {library}, or set MPI4PY_LIBMPI to the other library"
    raise InputError(
        f"{name} started {count} processes, but {library} sees each as a world of size 1. {fix}."
    )


def find_mpirun(beside_python: bool = True) -> str | None:
    """The one in this virtual environment belongs to the library that mpi4py prefers."""
    folders = [os.path.dirname(sys.executable)] * beside_python + [os.environ.get("PATH", "")]
    if "MPI4PY_LIBMPI" in os.environ or "MPI4PY_MPIABI" in os.environ:
        folders.reverse()
    path = os.pathsep.join(folders)
    return shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path)
