"""The lock against setup.cfg, and the install scripts on a toy project with no network."""

import configparser
import os
import shutil
import subprocess
import sys
import threading
import venv
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from support import BIN, ROOT

sys.path.append(str(ROOT / "scripts"))
from lock import PYTHONS
from minimums import unmet_minimums
from pip_settings import PipSettings, read_pip_settings, uv_environment
from project import LOCK, SETUP, build_requirements, declared_requirements, locked_pins

SYSTEMS = [
    {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"},
    {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "aarch64"},
    {"sys_platform": "darwin", "platform_system": "Darwin", "platform_machine": "arm64"},
]
REFRESH = "Run python3 scripts/lock.py"


def applies(requirement, system):
    return requirement.marker is None or requirement.marker.evaluate(system)


def locked_versions(system):
    versions = {}
    for name, lines in locked_pins().items():
        for pin in map(Requirement, lines):
            if applies(pin, system):
                assert name not in versions
                (specifier,) = pin.specifier
                versions[name] = specifier.version
    return versions


def all_requirements():
    setup = configparser.ConfigParser()
    setup.read(SETUP)
    lines = declared_requirements(*setup["options.extras_require"]) + build_requirements()
    return [Requirement(line) for line in lines]


@pytest.mark.parametrize("python", PYTHONS)
def test_the_lock_pins_every_requirement_within_its_range(python):
    for system in SYSTEMS:
        system = system | {"python_version": python, "python_full_version": f"{python}.0"}
        versions = locked_versions(system)
        for requirement in all_requirements():
            if applies(requirement, system):
                name = canonicalize_name(requirement.name)
                assert name in versions, REFRESH
                assert versions[name] in requirement.specifier, REFRESH


def test_the_lock_pins_what_the_installed_pins_need():
    versions = locked_versions({})
    checked = 0
    for package in metadata.distributions():
        if versions.get(canonicalize_name(package.name)) != package.version:
            continue
        for requirement in map(Requirement, package.requires or []):
            if applies(requirement, {"extra": ""}):
                assert versions[canonicalize_name(requirement.name)] in requirement.specifier
                checked += 1
    if not checked:
        pytest.skip("needs an environment that was installed from the lock")


def test_the_lock_has_only_public_releases_and_names_no_place():
    assert "/" not in LOCK.read_text().replace("scripts/lock.py", "")
    for lines in locked_pins().values():
        for pin in map(Requirement, lines):
            (specifier,) = pin.specifier
            version = Version(specifier.version)
            assert specifier.operator == "=="
            assert not version.is_prerelease and version.local is None, pin


def test_a_minimum_that_was_passed_over_is_named():
    requirements = ["numpy>=2", "PyYAML>=6", "torch>=2.7,<3", "scs>=3.2", "rich"]
    installed = "numpy==2.0.0\npyyaml==6.0\ntorch==2.7.0+cpu\nscs==3.20\nrich==1.0\n"
    assert unmet_minimums(requirements, installed) == [
        "  scs>=3.2: the oldest that installs is 3.20",
        "  rich: it has none",
    ]


@pytest.mark.parametrize(
    ("python", "system", "machine", "refusal"),
    [
        ("3.10", "linux", "x86_64", f"needs {PYTHONS[0]} to {PYTHONS[-1]}"),
        ("3.15", "linux", "x86_64", "this is Python 3.15"),
        ("3.12", "darwin", "x86_64", "Intel Macs"),
        (PYTHONS[0], "darwin", "arm64", None),
        (PYTHONS[-1], "linux", "aarch64", None),
    ],
)
def test_run_sh_refuses_a_python_without_wheels(python, system, machine, refusal):
    shutil.copy(ROOT / "run.sh", ".")
    stand_in = Path("python").absolute()
    stand_in.write_text(
        f"#!{sys.executable}\n"
        "import platform, sys\n"
        "if sys.argv[1] == '-m': sys.exit('making the environment')\n"
        f"sys.version_info = ({python.replace('.', ', ')}, 0)\n"
        f"sys.platform, platform.machine = {system!r}, lambda: {machine!r}\n"
        "exec(sys.argv[2])\n"
    )
    stand_in.chmod(0o755)
    environment = os.environ | {"PYTHON": str(stand_in)}
    done = subprocess.run(["./run.sh"], env=environment, capture_output=True, text=True)
    assert (refusal or "making the environment") in done.stderr
    assert (done.returncode == 2) == (refusal is not None)


@pytest.fixture
def pip_conf(monkeypatch, tmp_path):
    """Return the path of a pip.conf that has the last word, with no variable to override it."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "pip.conf"


def test_uv_gets_the_settings_that_pip_would_use(pip_conf, monkeypatch, tmp_path):
    pip_conf.write_text(
        "[global]\nindex-url = https://global.invalid\ncert = site.pem\ntimeout = 90.5\n"
        "[install]\nindex-url = https://install.invalid\ntrusted-host = a.invalid b.invalid\n"
        f"find-links =\n  {tmp_path}\n  missing\n"
    )
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"https://extra.invalid {tmp_path.as_uri()}/missing")
    found = uv_environment(read_pip_settings(Path(sys.executable)), {"SSL_CERT_FILE": "other.pem"})
    assert found["UV_DEFAULT_INDEX"] == "https://install.invalid"
    assert found["UV_EXTRA_INDEX_URL"] == "https://extra.invalid"
    assert found["UV_FIND_LINKS"] == tmp_path.as_uri()
    assert found["UV_INSECURE_HOST"] == "a.invalid b.invalid"
    assert found["UV_HTTP_TIMEOUT"] == "91"
    assert found["SSL_CERT_FILE"] == "site.pem"


def test_an_index_that_the_user_gave_uv_wins():
    pip = PipSettings(index_url="https://pip.invalid")
    assert uv_environment(pip, {"UV_DEFAULT_INDEX": "own"})["UV_DEFAULT_INDEX"] == "own"
    assert "UV_DEFAULT_INDEX" not in uv_environment(pip, {"UV_INDEX_URL": "own"})


def write_wheel(folder, name, version, *requirements):
    """Write a wheel with one module, which holds its version."""
    info = f"{name}-{version}.dist-info"
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += ["Provides-Extra: more"] + [f"Requires-Dist: {line}" for line in requirements]
    files = {
        f"{name}.py": f"VERSION = {version!r}\n",
        f"{info}/METADATA": "\n".join(headers) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


class Toy:
    """A checkout with our scripts. It needs `base`, `extra` for an extra, and `tool` to build."""

    BACKEND = (
        "import pathlib, shutil, tool\n"
        "def build_editable(folder, *_, **__):\n"
        "    pathlib.Path('built-with').write_text(tool.VERSION)\n"
        "    shutil.copy('toy-1-py3-none-any.whl', folder)\n"
        "    return 'toy-1-py3-none-any.whl'\n"
    )

    def __init__(self):
        shutil.copytree(ROOT / "scripts", "scripts")
        Path("requirements").mkdir()
        Path("wheels").mkdir()
        for name in ("base", "extra", "tool", "own"):
            for version in ("1", "2", "3"):
                write_wheel("wheels", name, version)
        write_wheel(".", "toy", "1", "base", "extra; extra == 'more'")
        Path("setup.cfg").touch()
        Path("backend.py").write_text(self.BACKEND)
        Path("pyproject.toml").write_text(
            '[build-system]\nrequires = ["tool"]\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        )

        # Borrowing pip and uv saves seconds, and the network.
        venv.create(".venv", symlinks=True)
        (self.site_packages,) = Path(".venv/lib").glob("*/site-packages")
        (self.site_packages / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))
        Path(".venv/bin/uv").symlink_to(BIN / "uv")

    def lock(self, version):
        pins = [f"{name}=={version}" for name in ("base", "extra", "tool")]
        Path("requirements/lock.txt").write_text(
            "\n".join([*pins, f"uv=={metadata.version('uv')}"])
        )

    def install(self, *extras):
        command = [".venv/bin/python", "scripts/install.py", *extras]
        return subprocess.run(command, capture_output=True, text=True)

    def modules(self):
        paths = self.site_packages.glob("*.py")
        return {path.stem: path.read_text().split("'")[1] for path in paths}


@pytest.fixture
def toy(pip_conf):
    if not (BIN / "uv").exists():
        pytest.skip("needs uv, which run.sh installs")
    pip_conf.write_text("[install]\nno-index = true\nfind-links = wheels\n")
    toy = Toy()
    toy.lock("1")
    return toy


def test_an_environment_follows_the_lock_and_keeps_what_the_user_added(toy):
    assert toy.install().returncode == 0
    assert toy.modules() == {"toy": "1", "base": "1"}
    assert Path("built-with").read_text() == "1"
    assert list(toy.site_packages.glob("__pycache__/base.*.pyc"))

    assert toy.install("more").returncode == 0
    subprocess.run([".venv/bin/python", "-m", "pip", "install", "--quiet", "own"], check=True)
    toy.lock("2")
    assert toy.install().returncode == 0
    assert toy.modules() == {"toy": "1", "base": "2", "extra": "2", "own": "3"}

    shutil.rmtree("wheels")
    Path(".venv/bin/uv").unlink()
    second_start = toy.install()
    assert (second_start.returncode, second_start.stderr) == (0, "")


def test_a_package_that_an_interrupted_install_left_incomplete_is_repaired(toy):
    assert toy.install().returncode == 0
    Path("wheels").rename("away")
    assert toy.install("more").returncode != 0
    Path("away").rename("wheels")
    with zipfile.ZipFile("wheels/extra-1-py3-none-any.whl") as wheel:
        wheel.extractall(toy.site_packages)
    (toy.site_packages / "extra.py").unlink()
    (toy.site_packages / "base.py").write_text("VERSION = 'built by the user'")

    assert toy.install().returncode == 0
    assert toy.modules() == {"toy": "1", "base": "built by the user", "extra": "1"}


@pytest.mark.parametrize("lost", ["METADATA", "RECORD"])
def test_a_package_that_an_interrupted_upgrade_half_removed_is_replaced(toy, lost):
    assert toy.install().returncode == 0
    toy.lock("2")
    (toy.site_packages / "base-1.dist-info" / lost).unlink()
    done = toy.install()
    assert done.returncode == 0, done.stderr
    assert toy.modules() == {"toy": "1", "base": "2"}
    assert not (toy.site_packages / "base-1.dist-info").exists()


def test_the_install_goes_through_pips_proxy_to_pips_index(toy, pip_conf):
    requested = []

    class ProxyAndIndex(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            name = self.path.rstrip("/").rpartition("/")[2]
            if name.endswith(".whl"):
                body = Path("wheels", name).read_bytes()
            else:
                body = f'<a href="/{name}-1-py3-none-any.whl">wheel</a>'.encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), ProxyAndIndex) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        pip_conf.write_text(f"[install]\nindex-url = {url}/simple\nproxy = {url}\n")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        done = toy.install()
        server.shutdown()
    assert done.returncode == 0, done.stderr
    # Only a request to a proxy has the host in its path.
    assert f"{url}/base-1-py3-none-any.whl" in requested
