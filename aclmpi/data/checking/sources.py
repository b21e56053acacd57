"""Checking any source's clients. A table hands over its columns; others have only examples."""

from dataclasses import replace

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.budget import IS_SPOOLED
from aclmpi.data.checking.check import DataCheck, check_rows
from aclmpi.data.checking.hashing import hash_bytes
from aclmpi.data.checking.rows import CheckedRows, Column, outcome_columns
from aclmpi.data.checking.sharing import Sharing
from aclmpi.data.clients import LoadedClients
from aclmpi.data.names import natural_order
from aclmpi.data.spool import Inputs, SpooledInputs
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World

INPUT_SHAPES = Label("the shape of an example's input", Content.PUBLIC)
CLASS_NAMES = Label("the classes that a rank's clients have", Content.SCHEMA)

# A longer vector is taken for a signal or a network's features, whose entries mean little alone.
MAX_INPUTS_AS_COLUMNS = 200
COLUMNS_NOT_CHECKED = (
    "The inputs were checked only for copies, since data.memory has no room for their columns."
)


def check_clients(loaded: LoadedClients, config: DataConfig, world: World) -> DataCheck:
    """Return the check of all ranks' clients. Every rank must call it.

    Clients that were dealt out from a public set differ by design, and get no findings.
    """
    is_simulated = config.about_source.dealt or loaded.is_dealt
    if loaded.read_rows:
        rows = loaded.read_rows()
    else:
        rows = _rows_of_examples(loaded, config, world, with_inputs=not is_simulated)
    checked = check_rows(rows, loaded.names, Sharing(world=world, owners=loaded.owners))
    return replace(checked, findings=[] if is_simulated else checked.findings, notes=rows.notes)


def _rows_of_examples(
    loaded: LoadedClients, config: DataConfig, world: World, *, with_inputs: bool
) -> CheckedRows:
    clients = loaded.clients
    sizes = [len(client.y_train) + len(client.y_test) for client in clients]
    targets = [y for client in clients for y in (client.y_train, client.y_test) if len(y)]
    rows = CheckedRows(
        slots=np.repeat(np.arange(len(clients)), np.array(sizes, np.int64)),
        outcome=_read_outcome(targets, loaded, world),
        features=[],
    )
    if not with_inputs:
        return rows

    inputs = [x for client in clients for x in (client.x_train, client.x_test) if len(x)]
    shapes = set().union(*world.aggregator.collect(INPUT_SHAPES, {x.shape[1:] for x in inputs}))
    shape = max(shapes, default=())
    are_columns = len(shapes) == len(shape) == 1 and shape[0] <= MAX_INPUTS_AS_COLUMNS
    may_be_tokens = config.has_text or not config.scale
    if are_columns and not may_be_tokens and "backbone" not in loaded.reader:
        is_spooled = any(isinstance(x, SpooledInputs) for x in inputs)
        if not any(world.aggregator.collect(IS_SPOOLED, is_spooled)):
            return replace(rows, features=_as_columns(inputs, shape))
        rows = replace(rows, notes=[COLUMNS_NOT_CHECKED])
    hashes = (hash_bytes(example.tobytes()) for x in inputs for example in x)
    return replace(rows, contents=[np.fromiter(hashes, np.uint64)])


def _as_columns(inputs: list[Inputs], shape: tuple[int, ...]) -> list[Column]:
    joined = np.concatenate([np.zeros((0, *shape)), *inputs])
    return [Column(name=f"input {n}", values=values) for n, values in enumerate(joined.T)]


def _read_outcome(targets: list[np.ndarray], loaded: LoadedClients, world: World) -> list[Column]:
    """Return the targets as columns. Every rank must call it."""
    classes = loaded.labels
    if not loaded.task.has_classes:
        values = loaded.task.join_targets(targets)
    elif classes:
        values = np.concatenate([np.zeros(0, np.int64), *targets])
    else:
        texts = np.concatenate([np.zeros(0, str), *map(_as_texts, targets)])
        own_classes, places = np.unique(texts, return_inverse=True)
        by_rank = world.aggregator.collect(CLASS_NAMES, set(own_classes.tolist()))
        classes = sorted(set().union(*by_rank), key=natural_order)
        place_of = {name: place for place, name in enumerate(classes)}
        values = np.array([place_of[name] for name in own_classes], np.int64)[places]
    return outcome_columns(values, classes, label="y", event="event")


def _as_texts(labels: np.ndarray) -> np.ndarray:
    return (labels.astype(np.int64) if labels.dtype.kind == "f" else labels).astype(str)
