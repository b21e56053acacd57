"""Self-contained HTML pages: the report of one run, and the comparison of several."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from aclmpi.reports.comparison import comparison
from aclmpi.reports.single import single
from aclmpi.storage.files import write_bytes
from aclmpi.storage.stored import StoredRun


def write_report(runs: list[StoredRun], path: Path) -> None:
    name, page = ("single", single(runs[0])) if len(runs) == 1 else ("comparison", comparison(runs))
    write_bytes(path, _render(name, page).encode(errors="backslashreplace"))


def _embedded(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _render(name: str, page: dict[str, Any]) -> str:
    loader = jinja2.PackageLoader("aclmpi.reports", "templates")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"percent": "{:.1%}".format, "embedded": _embedded}
    return pages.get_template(f"{name}.html").render(page)
