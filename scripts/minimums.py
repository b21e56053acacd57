"""Run the main job with each dependency at the minimum version that setup.cfg states.

The install goes into a temporary environment. Any arguments are passed to pytest, which runs
there after the job.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from lock import PYTHONS
from pinned_uv import Uv, temporary_uv
from project import LOCK, ROOT, declared_requirements, normalize_name

# The extras that users install. The tools of the others have no minimums.
EXTRAS = ("backbones", "onnx")
MINIMUM = re.compile(r"(?P<name>[\w.-]+)>=(?P<version>[\w.]+)")


def main() -> None:
    """Install the minimums, and fail if one cannot be installed or the job or a test fails."""
    pytest_arguments = sys.argv[1:]
    if f"{sys.version_info.major}.{sys.version_info.minor}" != PYTHONS[0]:
        raise SystemExit(f"Run this with Python {PYTHONS[0]}, for which the minimums have wheels.")

    with temporary_uv() as uv:
        install_minimums(uv)
        installed = uv.run_pip("freeze", "--exclude-editable")
        unmet = unmet_minimums(declared_requirements(*EXTRAS), installed)
        if unmet:
            raise SystemExit("\n".join(["Raise these minimums in setup.cfg:", *unmet]))

        # The job would go on without its solver, so a broken one has to be found first.
        run_in(uv.prefix, "python", "-c", "import cvxpy, scs")
        job = ["aclmpi", "run", ROOT / "configs/default.yaml", "--out", uv.prefix / "run"]
        run_in(uv.prefix, "mpirun", "-n", "2", *job)
        if pytest_arguments:
            uv.run_pip("install", "--constraints=-", "--editable=.[test]", stdin=installed)
            run_in(uv.prefix, "python", "-m", "pytest", *pytest_arguments)
    print("The minimum versions work.")


def install_minimums(uv: Uv) -> None:
    """Install the oldest wheels of the direct dependencies, and the newest of theirs."""
    print("Installing the minimum versions.", flush=True)
    # The mpich wheel gives the job an MPI on any machine.
    uv.run_pip("install", f"--constraints={LOCK.relative_to(ROOT)}", "mpich")
    uv.run_pip(
        "install",
        "--resolution=lowest-direct",
        "--only-binary=:all:",
        "--prerelease=disallow",
        *declared_requirements(*EXTRAS),
    )
    uv.run_pip("install", "--no-deps", "--editable=.")


def unmet_minimums(requirements: list[str], installed: str) -> list[str]:
    """Return a line for each requirement whose installed version is not its minimum.

    `installed` has a `name==version` on each line. uv silently passes over a minimum that has no
    wheel or that conflicts with another, and the job would then say nothing about it.
    """
    versions = dict(line.split("==") for line in installed.splitlines())
    unmet = []
    for requirement in requirements:
        minimum = MINIMUM.match(requirement)
        if minimum is None:
            unmet.append(f"  {requirement}: it has none")
            continue
        version = versions[normalize_name(minimum["name"])]
        if _without_trailing_zeros(version) != _without_trailing_zeros(minimum["version"]):
            unmet.append(f"  {requirement}: the oldest that installs is {version}")
    return unmet


def run_in(prefix: Path, *command: str | Path) -> None:
    """Run a command in the checkout with this environment's programs first. Exit if it fails."""
    path = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PATH": path})
    if done.returncode != 0:
        raise SystemExit(done.returncode)


def _without_trailing_zeros(version: str) -> str:
    """Return 2 for 2.0.0, and for a site's own build such as 2.0.0+cpu."""
    public_version = version.partition("+")[0]
    return re.sub(r"(\.0+)+$", "", public_version)


if __name__ == "__main__":
    main()
