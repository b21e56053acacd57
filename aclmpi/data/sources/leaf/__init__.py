"""FEMNIST and Sent140, whose clients are their own writers and users."""

from aclmpi.data.sources.leaf.source import load, read_new

__all__ = ["load", "read_new"]
