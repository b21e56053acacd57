"""Resolve setup.cfg, with every extra, into requirements/lock.txt, and check its wheels.

Pins that still fit their ranges stay as they are, unless an option upgrades them.
"""

import argparse
import dataclasses
import os

from pinned_uv import Uv, temporary_uv
from project import LOCK, ROOT, SETUP, build_requirements, locked_pins

# run.sh refuses other Pythons, and tests/test_install.py checks that the two agree.
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
PLATFORMS = ("x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin")
OLDEST_MACOS = "14.0"
# Pure Python, for the tests alone, and published without wheels. setuptools builds them.
SOURCE_ONLY = ("autograd-gamma", "odfpy")


def main() -> None:
    """Write the lock, then fail if a supported system would have to compile any of it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upgrade", action="store_true", help="take the newest of everything")
    parser.add_argument(
        "--upgrade-package",
        action="append",
        default=[],
        metavar="NAME",
        help="take the newest of one package, or the version in NAME==VERSION",
    )
    options = parser.parse_args()
    upgrades = [f"--upgrade-package={name}" for name in options.upgrade_package]
    if options.upgrade:
        upgrades.append("--upgrade")

    with temporary_uv() as uv:
        # A site's own wheels, such as torch's +cpu builds, would pin what nobody else can get.
        main_index = dataclasses.replace(uv.pip, extra_index_urls=(), find_links=())
        public_uv = dataclasses.replace(uv, pip=main_index)
        write_lock(public_uv, upgrades)
        check_wheels(public_uv)


def write_lock(uv: Uv, upgrades: list[str]) -> None:
    """Resolve the package, its extras and its build requirements for all systems at once."""
    uv.run_pip(
        "compile",
        SETUP.relative_to(ROOT),
        "-",
        "--all-extras",
        "--universal",
        f"--python-version={PYTHONS[0]}",
        # One version for every Python, so that what is tested on one holds on the others.
        "--fork-strategy=fewest",
        "--prerelease=disallow",
        f"--build-constraints={LOCK.relative_to(ROOT)}",
        f"--output-file={LOCK.relative_to(ROOT)}",
        "--custom-compile-command=python3 scripts/lock.py",
        *upgrades,
        stdin="\n".join(build_requirements()),
    )


def check_wheels(uv: Uv) -> None:
    """Exit unless every pin has a wheel for each supported Python on each platform."""
    os.environ["MACOSX_DEPLOYMENT_TARGET"] = OLDEST_MACOS
    pins = []
    for name, lines in locked_pins().items():
        if name not in SOURCE_ONLY:
            pins += lines

    for platform in PLATFORMS:
        for python in PYTHONS:
            print(f"Checking the wheels for Python {python} on {platform}", flush=True)
            uv.run_pip(
                "compile",
                "-",
                "--no-deps",
                "--only-binary=:all:",
                f"--python-platform={platform}",
                f"--python-version={python}",
                stdin="\n".join(pins),
            )


if __name__ == "__main__":
    main()
