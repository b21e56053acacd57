"""A table's target and features as `privacy.schema` declares them, with no look at any cell."""

from aclmpi.config import DataConfig
from aclmpi.data.names import column_key, value_key
from aclmpi.data.schema import Range, Schema
from aclmpi.data.table.features import Feature
from aclmpi.data.table.outcomes import Outcome


def declared_task(schema: Schema, config: DataConfig) -> str:
    if config.event or (label := config.label or "") not in schema:
        return "survival" if config.event else config.task
    listed = column_key(label) in map(column_key, config.categorical)
    return "classification" if listed and config.task == "auto" else schema.task(label, config.task)


def declared(
    schema: Schema, columns: dict[str, str], config: DataConfig, words: bool
) -> tuple[Outcome, Range | None, list[Feature]]:
    """A number's range becomes −1 to 1. With `words`, the text needs a vocabulary too."""
    label, task = config.label or "", declared_task(schema, config)
    needed = dict.fromkeys(columns.values(), "[lowest, highest], or its categories")
    needed[label] = "[0, longest]" if config.event else "its classes, or [lowest, highest]"
    needed |= {config.text or "": "the words to look for"} if words else {}
    schema.require(needed, [*config.roles, *config.ignore, config.text or ""])
    listed, features = set(map(column_key, config.categorical)), []
    for key, name in sorted(columns.items()):
        if schema.range(name) and key not in listed:
            low, high = schema.needed_range(name)
            features.append(Feature(key, name, (low + high) / 2, (high - low) / 2, flagged=True))
        else:
            keys = {"", *(value_key(value, config.match_case) for value in schema.values(name))}
            features.append(Feature(key, name, categories=sorted(keys)))
    if task == "classification":
        return Outcome(task, *schema.classes(label, config.match_case)), None, features
    ends = schema.needed_range(label)
    return Outcome(task, [], [], size=max(map(abs, ends))), ends, features
