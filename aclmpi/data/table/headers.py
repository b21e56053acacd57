"""Which columns may become features, from the headers of all clients' files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from aclmpi.config import DataConfig
from aclmpi.data.names import column_key
from aclmpi.data.table.sheets import Sheet, require_column
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing

HEADERS = Label("the paths of the files, and the names of their columns", Content.PUBLIC)

# A file's names of columns, by their keys.
Header = dict[str, str]


def collect_headers(own_sheets: Sequence[Sheet], world: World) -> dict[Path, Header]:
    """Return the header of every file that any rank has read. Every rank must call it."""
    own_headers = {sheet.path: sheet.names for sheet in own_sheets}
    headers: dict[Path, Header] = {}
    for rank_headers in world.aggregator.collect(HEADERS, own_headers):
        headers.update(rank_headers)
    return headers


def find_feature_columns(headers: Mapping[Path, Header], config: DataConfig) -> dict[str, str]:
    """Return, by key, the name of each column that has no other role and is not ignored.

    Raises an InputError if a file lacks one of them, or the config names a column that none has.
    """
    paths = sorted(headers)
    all_names: Header = {}
    for path in reversed(paths):  # so that a name is spelt as in the first file that has it
        all_names.update(headers[path])
    _check_listed_columns(all_names, config)

    other_roles = [*config.roles, config.text, *config.ignore]
    excluded = {column_key(name) for name in other_roles if name}
    columns = {key: name for key, name in all_names.items() if key not in excluded}
    for path in paths:
        lacking = [name for key, name in columns.items() if key not in headers[path]]
        if lacking:
            raise InputError(
                f"{path} lacks the column {listing(lacking)}, which other files have. "
                "Add it, or list it in data.ignore."
            )
    return columns


def _check_listed_columns(all_names: Header, config: DataConfig) -> None:
    """Raise an InputError if one of the config's lists of columns has a name that no file has."""
    names_by_setting = {
        "data.ignore": config.ignore,
        "data.numeric": config.numeric,
        "data.categorical": config.categorical,
    }
    for setting, names in names_by_setting.items():
        for name in names:
            require_column(config.path or Path(), all_names, name=name, setting=setting)
