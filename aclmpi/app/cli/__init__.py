"""The command line."""

from aclmpi.app.cli.entry import main

__all__ = ["main"]
