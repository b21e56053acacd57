"""The version of uv that the lock pins, brought into a virtual environment by pip."""

import os
import subprocess
import tempfile
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pip_settings import PipSettings, read_pip_settings, uv_environment
from project import ROOT, locked_pins


@dataclass(frozen=True, kw_only=True)
class Uv:
    """uv in a virtual environment, which finds packages where that environment's pip does."""

    prefix: Path
    pip: PipSettings

    def run_pip(self, command: str, *arguments: str | Path, stdin: str = "") -> str:
        """Run `uv pip COMMAND` in the checkout and return its output. Exit if it fails.

        uv reports its own errors. Paths are relative to the checkout, so that none of this
        machine's reach the lock.
        """
        options = ["--quiet", "--python", str(self.prefix / "bin/python")]
        if self.pip.no_index and command != "freeze":
            options.append("--no-index")
        done = subprocess.run(
            [self.prefix / "bin/uv", "pip", command, *options, *arguments],
            cwd=ROOT,
            env=uv_environment(self.pip, os.environ),
            input=stdin,
            stdout=subprocess.PIPE,
            text=True,
        )
        if done.returncode != 0:
            raise SystemExit(f"uv pip {command} failed.")
        return done.stdout


def bootstrap_uv(prefix: Path) -> Uv:
    """Install the pinned uv in this virtual environment, unless it is there, and return it."""
    python = prefix / "bin/python"
    (pin,) = locked_pins()["uv"]
    if pin != _installed_pin(prefix):
        options = ["--quiet", "--disable-pip-version-check", "--force-reinstall"]
        done = subprocess.run([python, "-m", "pip", "install", *options, "--only-binary=uv", pin])
        if done.returncode != 0:
            raise SystemExit(f"pip could not install {pin}.")
    return Uv(prefix=prefix, pip=read_pip_settings(python))


@contextmanager
def temporary_uv() -> Iterator[Uv]:
    """Yield the pinned uv in an empty virtual environment, which is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="aclmpi-") as folder:
        venv.create(folder, with_pip=True, symlinks=True)
        yield bootstrap_uv(Path(folder))


def _installed_pin(prefix: Path) -> str | None:
    """Return `uv==VERSION` for the environment's uv, or None if it has none that runs."""
    try:
        banner = subprocess.check_output([prefix / "bin/uv", "--version"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    name, version, *_ = banner.split()
    return f"{name}=={version}"
