"""The folder in which a host keeps downloaded data sets, cached features and its secrets."""

import os
from pathlib import Path


def data_home() -> Path:
    """Return $ACLMPI_DATA, or else the folder `aclmpi` in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ACLMPI_DATA") or cache / "aclmpi")
