"""pip's settings for indexes, certificates and proxies, as the variables that uv reads.

uv reads neither pip.conf nor the PIP_* variables, and many sites reach their packages only
through those. Variables, unlike arguments, keep an index's password out of the process list.
"""

import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

PYPI = "https://pypi.org/simple"
UV_TIMEOUT_SECONDS = 30

# Only pip's own parser knows which file, section, variable and alias has the last word.
PRINT_OPTIONS = """
import json, sys
from pip._internal.commands import create_command
options, _ = create_command("install").parse_args([])
print(json.dumps({name: getattr(options, name) for name in sys.argv[1:]}))
"""


@dataclass(frozen=True, kw_only=True)
class PipSettings:
    """The options of `pip install` that say where packages come from, under pip's names."""

    index_url: str = PYPI
    extra_index_urls: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    trusted_hosts: tuple[str, ...] = ()
    cert: str | None = None
    client_cert: str | None = None
    proxy: str | None = None
    timeout: float = 0


def read_pip_settings(python: Path) -> PipSettings:
    """Return the settings that the pip of this interpreter would install with."""
    names = [field.name for field in fields(PipSettings)]
    answer = subprocess.run([python, "-c", PRINT_OPTIONS, *names], capture_output=True, text=True)
    if answer.returncode != 0:
        print("Could not read pip's settings, so only uv's own apply.", file=sys.stderr)
        return PipSettings()
    return PipSettings(**json.loads(answer.stdout))


def uv_environment(pip: PipSettings, environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` with pip's settings added. A UV_* variable that is set there wins."""
    defaults = _index_variables(pip, environment) | {
        # A site's proxy signs with a certificate that only the system's store knows.
        "UV_SYSTEM_CERTS": "1",
        "UV_HTTP_TIMEOUT": str(max(math.ceil(pip.timeout), UV_TIMEOUT_SECONDS)),
    }
    return defaults | dict(environment) | _connection_variables(pip, environment)


def _index_variables(pip: PipSettings, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that say where to look for packages."""
    variables = {}
    if pip.index_url != PYPI and "UV_INDEX_URL" not in environment:
        variables["UV_DEFAULT_INDEX"] = pip.index_url

    extra_indexes = _without_missing_paths(pip.extra_index_urls)
    if extra_indexes:
        variables["UV_EXTRA_INDEX_URL"] = " ".join(extra_indexes)
        # Like pip, look in every index. uv would stop at the first that has any version.
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"

    links = _without_missing_paths(pip.find_links)
    if links:
        variables["UV_FIND_LINKS"] = ",".join(links)
    if pip.trusted_hosts:
        variables["UV_INSECURE_HOST"] = " ".join(pip.trusted_hosts)
    return variables


def _connection_variables(pip: PipSettings, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the certificates and the proxy that pip prefers to the usual variables."""
    variables = {}
    bundle = pip.cert or environment.get("REQUESTS_CA_BUNDLE") or environment.get("CURL_CA_BUNDLE")
    if bundle:
        variable = "SSL_CERT_DIR" if os.path.isdir(bundle) else "SSL_CERT_FILE"
        variables[variable] = bundle
    if pip.client_cert:
        variables["SSL_CLIENT_CERT"] = pip.client_cert
    if pip.proxy:
        for variable in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
            variables[variable] = pip.proxy
    return variables


def _without_missing_paths(locations: tuple[str, ...]) -> list[str]:
    """Return the URLs, and the paths that exist. pip skips the other paths, but uv stops."""
    kept = []
    for location in locations:
        url = urlparse(location)
        if url.scheme in ("http", "https"):
            kept.append(location)
            continue
        path = Path(url2pathname(url.path) if url.scheme == "file" else location).expanduser()
        if path.exists():
            kept.append(path.resolve().as_uri())
    return kept
