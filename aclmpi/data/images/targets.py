"""From the names of images' folders to their targets: classes, or numbers to predict."""

import re
from collections import Counter

import numpy as np

from aclmpi.data.features.vocabulary import name_frequent
from aclmpi.data.names import natural_order, places_of, unify_yes_and_no, value_key
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing
from aclmpi.tasks.task import Task

NUMBER = re.compile(r"-?\d{1,20}(\.\d+)?")

CLASS_COUNTS = Label("the class folders' names, and their numbers of images", Content.COUNTS)


def agree_on_classes(
    names_by_client: list[list[str]], world: World, *, match_case: bool, guards_rows: bool
) -> tuple[list[str], list[str]]:
    """Return one spelling of each class, in order, and notes on the spellings that were merged.

    `names_by_client` has the class folder of each image, for each of this rank's clients. Every
    rank must call it.
    """
    counts = _count_folder_names(names_by_client, world, guards_rows=guards_rows)
    notes = []

    spelling_of_key: dict[str, str] = {}
    for name in sorted(counts):
        spelling_of_key.setdefault(value_key(name, match_case=match_case), name)
    merged = sorted(counts.keys() - spelling_of_key.values())
    if merged:
        notes.append(
            f"Letter case is ignored in the classes {listing(merged)} (see data.match_case)."
        )

    usual_key = unify_yes_and_no({key: counts[name] for key, name in spelling_of_key.items()})
    if usual_key:
        spelling_of_key = {key: spelling_of_key.get(key, key) for key in usual_key.values()}
        notes.append(f"The classes {listing(sorted(usual_key))} are read as just no and yes.")
    classes = [spelling_of_key[key] for key in sorted(spelling_of_key, key=natural_order)]
    return classes, notes


def _count_folder_names(
    names_by_client: list[list[str]], world: World, *, guards_rows: bool
) -> Counter[str]:
    """Return the images in each class folder; or if `guards_rows`, the clients that name it."""
    counts_by_client = [Counter(names) for names in names_by_client]
    if guards_rows:
        return name_frequent(counts_by_client, world)
    own_counts: Counter[str] = sum(counts_by_client, Counter())
    return sum(world.aggregator.collect(CLASS_COUNTS, own_counts), Counter())


def number_classes(folder_names: list[str], classes: list[str], *, match_case: bool) -> np.ndarray:
    """Return the place of each folder's name among the classes, or −1 where it has none."""
    places = places_of([value_key(name, match_case=match_case) for name in classes])
    keys = [value_key(name, match_case=match_case) for name in folder_names]
    return np.array([places.get(key, -1) for key in keys], np.int64)


def parse_folder_numbers(folder_names: list[str], task: type[Task]) -> np.ndarray:
    """Return the numbers to predict, which are the names of the images' folders."""
    for name in sorted(set(folder_names)):
        if not NUMBER.fullmatch(value_key(name)):
            raise InputError(
                f"data.task is {task.name}, and the folder '{name}' is not named by a number. "
                "Name each after its images' value, such as 42.5."
            )
    values = np.array([float(value_key(name)) for name in folder_names])
    first_fault = task.first_fault(values)
    if first_fault:
        row, fault = first_fault
        raise InputError(f"The folder '{folder_names[row]}' cannot name a target. {fault.rule}")
    return values
