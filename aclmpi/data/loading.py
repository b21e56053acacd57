"""The way into the data: loading a run's clients, and reading further examples for it."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import cast

from aclmpi.config import DataConfig
from aclmpi.data.budget import MemoryBudget, choose_budget
from aclmpi.data.clients import LoadedClients, NewInput, SourceModule, SourceOverrides
from aclmpi.data.expected import check_expected_clients
from aclmpi.data.features.backbone import Backbone
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.features.extraction import (
    describe_extraction,
    find_pixel_levels,
    with_backbone_record,
    with_image_features,
    with_tuned_backbone,
)
from aclmpi.data.partitioning.cross_validation import HOLDS_NOTHING_OUT, Fold
from aclmpi.data.partitioning.resplitting import split_by_fold
from aclmpi.data.schema import Schema
from aclmpi.distributed.world import World
from aclmpi.errors import InputError, listing


def load_clients(
    config: DataConfig,
    seed: int,
    world: World,
    *,
    own: SourceOverrides | None = None,
    backbone: Backbone | None = None,
    schema: Schema | None = None,
    private: bool = False,
    fold: Fold | None = None,
) -> LoadedClients:
    """Return this rank's clients, as their source has them or as a backbone's features.

    `own` has what the source needs of the user's code. With a `fold`, the examples that it holds
    out are the test examples. Every rank must call it.
    """
    if fold is None and config.test_share == 0:
        fold = HOLDS_NOTHING_OUT
    guards_rows = private or world.aggregator.min_count > 1
    overrides = replace(
        _with_backbone(own or SourceOverrides(), backbone),
        schema=schema,
        private=private,
        guards_rows=guards_rows,
        fold=fold,
        budget=MemoryBudget() if private else choose_budget(config, world),
    )
    if backbone:
        # Other ranks may see the cache, so guarded examples' features stay out of it.
        backbone.caches = config.about_source.dealt or not guards_rows
        backbone.isolates_texts = private

    loaded = _import_source(config).load(config, seed, world, overrides)
    loaded = replace(loaded, held_bytes=overrides.budget.held_bytes)
    check_expected_clients(loaded.names, config)
    if fold and not loaded.follows_fold:
        # Simulated clients may share the rows of a test set.
        uses_test_examples = not (config.about_source.dealt or loaded.is_dealt)
        loaded = split_by_fold(loaded, fold, world.rank, uses_test_examples=uses_test_examples)
    if private:
        loaded = _with_note_on_empty_clients(loaded, world.rank)
    if backbone is None:
        return loaded

    if not backbone.for_text:  # a source encodes texts as it reads them
        levels = loaded.levels or find_pixel_levels(loaded.clients, world, coarse=guards_rows)
        backbone.set_levels(levels)
    if backbone.is_tuned:
        return with_tuned_backbone(loaded, backbone, world)
    if not backbone.for_text:
        loaded = with_image_features(loaded, backbone, world)
    loaded = with_backbone_record(loaded, backbone)
    if guards_rows:
        return loaded
    return loaded.with_note(describe_extraction(backbone, world))


def read_new(
    given: NewInput,
    config: DataConfig,
    encoding: Encoding,
    *,
    labelled: bool,
    backbone: Backbone | None,
) -> NewData:
    """Read further examples as a finished run read its own; with their targets if `labelled`."""
    if not isinstance(given, Path) and not config.about_source.in_python:
        raise InputError(f"The data is a {type(given).__name__}. Give a path, or a DataFrame.")
    source = _import_source(config)
    overrides = _with_backbone(SourceOverrides(), backbone)
    data = source.read_new(cast(Path, given), config, encoding, labelled, overrides)
    if backbone and not backbone.for_text and not backbone.is_tuned:
        return replace(data, x=backbone.encode(data.x))
    return data


def _with_note_on_empty_clients(loaded: LoadedClients, rank: int) -> LoadedClients:
    """Tell this rank alone of its clients without training examples. Privacy lets them pass."""
    own = zip(loaded.numbers_on(rank), loaded.clients, strict=True)
    empty = [loaded.names[number] for number, client in own if len(client.y_train) == 0]
    if not empty:
        return loaded
    note = f"Warning: there are no training examples of {listing(empty)}."
    return replace(loaded, local_notes=[*loaded.local_notes, note])


def _import_source(config: DataConfig) -> SourceModule:
    """Import the source's module. Some need heavy libraries, so none is imported before use."""
    return cast(SourceModule, import_module(config.about_source.module))


def _with_backbone(overrides: SourceOverrides, backbone: Backbone | None) -> SourceOverrides:
    if backbone is None:
        return overrides
    if backbone.for_text:
        return replace(overrides, text=backbone.text_encoder)
    return replace(overrides, framing=backbone.framing)
