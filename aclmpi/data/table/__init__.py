"""`source: table`: one file with a client column, or a folder with a file for each client."""

from aclmpi.data.table.new_rows import read_new
from aclmpi.data.table.source import load

__all__ = ["load", "read_new"]
