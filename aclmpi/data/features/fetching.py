"""Finding the files of `model.backbone`: on the Hugging Face hub, or in a folder of the user's."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.models.backbones import repository
from aclmpi.plugins import brief
from aclmpi.storage.files import checksum

# Settings, weights and tokenisers. No code and no pickle is ever fetched.
FILE_PATTERNS = ("*.json", "model*.safetensors", "*.txt", "*.model")
# As long as the hash of a commit on the hub.
REVISION_LENGTH = 40


class Snapshot(NamedTuple):
    """A backbone's files on this host."""

    folder: Path
    revision: str  # the hub's commit; for a folder of the user's, the hash of its files


def fetch_backbone(name: str, revision: str | None = None) -> Snapshot:
    """Return the files of a backbone at this revision, or at its latest."""
    location = repository(name)
    if Path(location).is_absolute():
        return _check_folder(Path(location), revision)

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            path = snapshot_download(
                location, revision=revision, allow_patterns=list(FILE_PATTERNS)
            )
    except Exception as error:  # the hub's client has many kinds
        raise InputError(
            f"Could not download the backbone {name} ({brief(error)}). Check the name; on a node "
            "without internet, copy the Hugging Face cache there first."
        ) from None
    folder = Path(path)
    return Snapshot(folder, revision=folder.name)


def fetch_on_every_host(name: str, world: World) -> Snapshot:
    """Return one revision of a backbone on all ranks. Every rank must call it.

    Rank 0 settles the revision, and one rank of each host downloads it.
    """
    revision = world.on_root(lambda: fetch_backbone(name).revision)
    place_on_host, _ = world.on_this_host(None)
    own_folder = None
    with world.agreement():
        if place_on_host == 0:
            own_folder = fetch_backbone(name, revision).folder
    _, folders = world.on_this_host(own_folder)
    folder = folders[0]
    assert folder
    return Snapshot(folder, revision)


def _check_folder(folder: Path, revision: str | None) -> Snapshot:
    """Return a folder of the user's, if it has a model's files and they are of this revision."""
    files = sorted(path for pattern in FILE_PATTERNS for path in folder.glob(pattern))
    checksums = [checksum(path) for path in files]
    found = hashlib.sha256(str(checksums).encode()).hexdigest()[:REVISION_LENGTH]
    if not files or revision not in (None, found):
        problem = "other files than this run was trained on" if files else "no model's files"
        raise InputError(f"model.backbone: {folder} holds {problem}. Copy the model there.")
    return Snapshot(folder, found)
