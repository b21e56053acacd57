"""What the project declares and what its lock pins, read with the standard library alone."""

import configparser
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOCK = ROOT / "requirements/lock.txt"
SETUP = ROOT / "setup.cfg"


def normalize_name(name: str) -> str:
    """Return a package's name as indexes spell it: in lower case, with hyphens."""
    return re.sub(r"[-_.]+", "-", name).lower()


def locked_pins() -> dict[str, list[str]]:
    """Return the lock's `name==version ; marker` lines by name.

    A package has several if its version depends on the platform.
    """
    pins: dict[str, list[str]] = {}
    for line in LOCK.read_text().splitlines():
        pin = line.partition("#")[0].strip()
        if pin:
            name = pin.partition("==")[0]
            pins.setdefault(name, []).append(pin)
    return pins


def declared_requirements(*extras: str) -> list[str]:
    """Return the ranges that setup.cfg gives for the package itself and for these extras."""
    setup = configparser.ConfigParser()
    setup.read(SETUP)
    lines = setup["options"]["install_requires"].splitlines()
    for extra in extras:
        lines += setup["options.extras_require"][extra].splitlines()
    return [line for line in lines if line]


def build_requirements() -> list[str]:
    """Return the ranges that pyproject.toml gives for building the package."""
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    return pyproject["build-system"]["requires"]
