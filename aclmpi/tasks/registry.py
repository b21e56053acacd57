"""The tasks by name, and which one some data asks for."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from aclmpi.config import DataConfig
from aclmpi.errors import InputError, suggest
from aclmpi.tasks.task import Task

# Each is a module of this package, whose `TASK` is the class.
TASK_NAMES = (
    "classification",
    "regression",
    "count",
    "survival",
)


def find_task(name: str) -> type[Task]:
    """Return the task with this name. An unknown name is an error."""
    if name not in TASK_NAMES:
        raise InputError(f"data.task: there is no task '{name}'. {suggest(name, TASK_NAMES)}")
    task: type[Task] = import_module(f"aclmpi.tasks.{name}").TASK
    return task


def configured_task(config: DataConfig) -> type[Task] | None:
    """Return the task that the config names or implies, or None if the targets must decide."""
    if config.task != "auto":
        return find_task(config.task)
    if config.event:
        return find_task("survival")
    return None


def inferred_task(*, from_numbers: bool) -> type[Task]:
    """Return the task for targets that look like measurements, or else like classes."""
    return find_task("regression" if from_numbers else "classification")


def check_task(config: DataConfig) -> None:
    """Refuse an unknown task, or one that does not go with the other keys of `data`."""
    task = configured_task(config)
    if task is not None:
        task.check_data_config(config)


def stored_task(classes: list[Any], stored: Mapping[str, Any]) -> Task:
    """Return the fitted task whose `stored()` gave this entry."""
    fields = dict(stored)
    name = fields.pop("task")
    return find_task(name).from_stored(classes, fields)
