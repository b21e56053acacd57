"""Models by name: built in, from torchvision, or the user's own. They know nothing of ranks."""

from aclmpi.models.building import build_model
from aclmpi.models.registry import is_built_in

__all__ = ["build_model", "is_built_in"]
