"""Named tensors, as safetensors files."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from aclmpi.storage.files import missing_or_damaged, write_bytes


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a file, or raise InputError."""
    try:
        return load_file(path)
    except (OSError, SafetensorError):
        raise missing_or_damaged(path) from None


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write tensors atomically. They must be contiguous, and share no memory."""
    write_bytes(path, save(tensors))
