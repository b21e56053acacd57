"""A table's target and features as `privacy.schema` declares them, with no look at any cell."""

from aclmpi.config import DataConfig
from aclmpi.data.names import column_key, value_key
from aclmpi.data.schema import Range, Schema
from aclmpi.data.table.features import Feature
from aclmpi.data.table.outcomes import Outcome
from aclmpi.tasks.registry import configured_task, inferred_task
from aclmpi.tasks.task import Task


def declared_task(schema: Schema, config: DataConfig) -> type[Task] | None:
    """Return the task that the config and the schema imply; None if the label has no entry."""
    label = config.label or ""
    task = configured_task(config)
    if task or label not in schema:
        return task
    if column_key(label) in map(column_key, config.categorical):
        return inferred_task(from_numbers=False)
    return schema.task(label)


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
    assert task  # the label has an entry by now
    if task.has_classes:
        return Outcome(task, *schema.classes(label, config.match_case)), None, features
    ends = schema.needed_range(label)
    return Outcome(task, [], [], size=max(map(abs, ends))), ends, features
