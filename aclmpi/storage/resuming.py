"""Checking that a run which is resumed is the same run: the same config, on the same data."""

from typing import Any

import numpy as np

from aclmpi.config import Config, differences
from aclmpi.errors import InputError, listing
from aclmpi.storage import layout
from aclmpi.storage.folder import RunFolder

# These change where or how fast a run goes, and not what it computes.
FREE_ON_RESUME = (
    "data.path",
    "data.expect",
    "data.memory",
    "fed.alignment.path",
    "train.device",
    "train.overlap",
    "train.placement",
    "train.stack",
    "train.checkpoint_seconds",
)
# A backbone's features are rounded differently on another machine, by less than this.
FEATURE_ROUNDING = 1e-6
FINGERPRINT_ROUNDING = 2e-3

OUTPUT_OF_COMMAND = {"run": "a run", "plan": "a plan", "validate": "a validation"}

Record = dict[str, Any]  # what run.json holds, or its part that describes the data


def with_stored_settings(config: Config, folder: RunFolder) -> Config:
    """Return `config` with the settings that the run in `folder` implies, where it names none.

    A run that was begun before a key existed thereby goes on as it began, although the key's
    default is another.
    """
    if not folder.has(layout.RECORD):
        return config
    for name, implied in folder.read(layout.RECORD)["implied_settings"].items():
        section = getattr(config, name)
        if section is None:  # which `check_same_run` reports as a change
            continue
        unset = {key: implied[key] for key in implied.keys() - section.model_fields_set}
        config = config.model_copy(update={name: section.model_copy(update=unset)})
    return config


def backbone_follows_library(folder: RunFolder) -> bool:
    """Return False if the folder's run was begun with a backbone that does not.

    Its models were trained on those features, so it goes on with them.
    """
    if not folder.has(layout.RECORD):
        return True
    backbone = folder.read(layout.RECORD)["encoding"]["reader"].get("backbone")
    return backbone is None or backbone["follows_library"]


def check_same_run(folder: RunFolder, command: str, config: Config, data: Record) -> None:
    """Raise InputError if `folder` holds a run with another config or other data."""
    if not folder.has(layout.RECORD):
        return
    record = folder.read(layout.RECORD)
    if record["command"] != command:
        held, wanted = (OUTPUT_OF_COMMAND[name] for name in (record["command"], command))
        raise InputError(f"{folder.path} holds {held}, not {wanted}. Choose another --out.")
    changes = config_changes(record, config) or data_changes(record, data)
    if changes:
        raise InputError(
            f"Cannot resume {folder.path}: {listing(changes)}. Undo the change, or start a "
            "new run with another --out."
        )


def config_changes(record: Record, config: Config) -> list[str]:
    """Return a phrase for each key by which `config` would compute otherwise than a stored run.

    A key that the stored config lacks counts as having had its default.
    """
    return setting_changes(Config.model_validate(record["config"]), config)


def setting_changes(stored: Config, config: Config) -> list[str]:
    """Return a phrase for each key by which `config` would compute otherwise than `stored`."""
    changes = differences(stored.as_dict(), config.as_dict())
    free = tuple(f"{key} " for key in FREE_ON_RESUME)
    return [change for change in changes if not change.startswith(free)]


def data_changes(stored: Record, current: Record) -> list[str]:
    """Return a phrase for each change of the data, naming its cause as nearly as can be told."""
    stored_digests = dict(zip(stored["clients"], stored["digests"], strict=True))
    digests = dict(zip(current["clients"], current["digests"], strict=True))
    stored_encoding, encoding = stored["encoding"], current["encoding"]
    stored_reader, reader = stored_encoding["reader"], encoding["reader"]

    changes = [f"client '{name}' is gone" for name in stored_digests if name not in digests]
    changes += [f"client '{name}' is new" for name in digests if name not in stored_digests]
    if stored_encoding["labels"] != encoding["labels"]:
        changes.append(f"the labels were {listing(stored_encoding['labels'])}")
    if stored["public"] != current["public"]:
        changes.append("the alignment file changed")
    changes += [f"column '{name}' changed" for name in _changed_columns(stored_reader, reader)]
    if stored_reader.get("text") != reader.get("text"):
        changes.append("the texts changed")
    if "backbone" in stored_reader and "backbone" in reader:
        if stored_reader["backbone"]["revision"] != reader["backbone"]["revision"]:
            changes.append("the backbone has another revision")
        elif _fingerprints_differ(stored_reader["backbone"], reader["backbone"]):
            changes.append("the backbone gives other features")
        elif not changes and _features_moved(stored_encoding, encoding):
            changes.append("the images or texts changed")
    if changes:
        return changes

    # Last, since a table's scales are shared: one changed cell changes every client's digest.
    changed = [name for name, digest in stored_digests.items() if digest != digests[name]]
    return [f"the data of client '{name}' changed" for name in changed]


def _changed_columns(stored_reader: Record, reader: Record) -> list[str]:
    """Return the names of a table's columns that are gone, new, or encoded otherwise."""
    stored_columns = {column["name"]: column for column in stored_reader.get("features", [])}
    columns = {column["name"]: column for column in reader.get("features", [])}
    changed = []
    for name, stored in stored_columns.items():
        if stored["percent"] is None:  # which may only mean that the run did not record it
            stored = {key: value for key, value in stored.items() if key != "percent"}
        if differences(stored, columns.get(name, {})):
            changed.append(name)
    return changed + [name for name in columns if name not in stored_columns]


def _fingerprints_differ(stored: Record, backbone: Record) -> bool:
    """Return whether two backbones answer a made-up example otherwise, if both recorded that."""
    found: list[float] = backbone.get("fingerprint", [])
    expected: list[float] = stored.get("fingerprint", found)
    return len(found) != len(expected) or not np.allclose(
        found, expected, atol=FINGERPRINT_ROUNDING
    )


def _features_moved(stored_encoding: Record, encoding: Record) -> bool:
    """Return whether the means of a backbone's features differ by more than rounding."""
    shifts = np.subtract(stored_encoding["mean"], encoding["mean"])
    return bool(np.abs(shifts).max() > FEATURE_ROUNDING)
