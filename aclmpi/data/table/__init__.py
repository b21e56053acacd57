"""`source: table`: one file with a client column, or a folder with a file for each client.

`source.load` is the place to start reading. A table goes through these stages:

    a file as text       files, which picks delimited, workbooks or parquet; encodings, rows,
                         regular_lines, sheets, limits
    cells as values      columns, which uses numbers, dates, categories and cells; shares
    rows as clients      layouts, client_rows; examples and descriptions, for which rows count;
                         headers
    what is predicted    outcomes, events; found by inference, or in a private run by declared
    training or test     splitting, subjects
    the features         profiling, with column_kinds, spellings, date_features and
                         wild_cells; or declared
    clients' examples    assembly, features

Under `privacy` or `disclosure` the rows are guarded: see protection, guarded and notes.
`leaks` warns of columns that would flatter the scores. `new_rows` reads a further table as a
finished run read its own.
"""

from aclmpi.data.table.new_rows import read_new
from aclmpi.data.table.source import load

__all__ = ["load", "read_new"]
