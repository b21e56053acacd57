"""Replacing loaded clients' images by a backbone's features. A source does so for its texts."""

import itertools
import math
from dataclasses import replace

import numpy as np

from aclmpi.data.clients import Client, LoadedClients
from aclmpi.data.features.backbone import Backbone
from aclmpi.data.home import data_home
from aclmpi.data.schema import Range
from aclmpi.data.spool import in_blocks
from aclmpi.distributed.aggregator import Content, Label
from aclmpi.distributed.world import World
from aclmpi.errors import InputError

# Pixels are taken to run up to 255 only if the brightest is at least this.
MIN_BYTE_PEAK = 64
COARSE_BITS = 3
# A backbone computes equal images once, among so many.
MAX_IMAGES_AT_ONCE = 2**20

PIXEL_RANGE = Label("the darkest and the brightest pixel", Content.SCHEMA)
IMAGE_SHAPE = Label("the shape of an image", Content.PUBLIC)
EXTRACTION_COUNTS = Label("examples whose features were computed, or known", Content.COUNTS)
EXTRACTION_TIME = Label("the time that features took, and whether they were kept", Content.PUBLIC)


def find_pixel_levels(clients: list[Client], world: World, *, coarse: bool = False) -> Range:
    """Return the pixel values of black and white. Every rank must call it.

    They are 0 and 1, or 0 and 255, where the training images suit those, and else their extremes.
    If `coarse`, those are rounded outwards before they are sent, so they are no image's own.
    """
    own_low, own_high = np.inf, -np.inf
    for client in clients:
        for block in in_blocks(client.x_train):
            own_low = min(own_low, float(block.min()))
            own_high = max(own_high, float(block.max()))
    if coarse and own_low <= own_high:
        own_low = -_round_up(-own_low)
        own_high = _round_up(own_high)
    negated_low, high = world.aggregator.max(PIXEL_RANGE, np.array([-own_low, own_high])).tolist()
    low = -negated_low

    if low >= 0 and high <= 1:
        return (0.0, 1.0)
    if low >= 0 and (MIN_BYTE_PEAK <= high <= 255 or low == high):
        return (0.0, 255.0)
    if low == high:
        return (low, high + 1)
    return (low, high)


def with_image_features(loaded: LoadedClients, backbone: Backbone, world: World) -> LoadedClients:
    """Return the clients with features in place of their images. Every rank must call it."""
    _check_images(loaded.clients, world)
    backbone.stored["shape"] = _first_image_shape(loaded.clients, world)

    # All go through the network together, so that small clients still fill its batches.
    parts = [x for client in loaded.clients for x in (client.x_train, client.x_test)]
    images = itertools.chain.from_iterable(parts)
    image_bytes = max((x[:1].nbytes for x in parts), default=0)
    at_once = int(np.clip(loaded.held_bytes / max(image_bytes, 1), 1, MAX_IMAGES_AT_ONCE))
    blocks = [np.zeros((0, backbone.length), np.float32)]
    while some := list(itertools.islice(images, at_once)):
        blocks.append(backbone.encode(some))
    features = np.concatenate(blocks)
    clients = []
    start = 0
    for client in loaded.clients:
        middle = start + len(client.x_train)
        end = middle + len(client.x_test)
        clients.append(replace(client, x_train=features[start:middle], x_test=features[middle:end]))
        start = end
    return replace(loaded, clients=clients)


def with_backbone_record(loaded: LoadedClients, backbone: Backbone) -> LoadedClients:
    """Return clients whose inputs are features, marked with the backbone that computed them."""
    record = backbone.stored | {"width": backbone.length}
    return replace(
        loaded,
        reader=loaded.reader | {"backbone": record},
        scaled=False,
        # Another rank would have to compute the features again, and might round them otherwise.
        movable=False,
    )


def with_tuned_backbone(loaded: LoadedClients, backbone: Backbone, world: World) -> LoadedClients:
    """Return clients whose pixels or tokens stay as they are, for a backbone with adapters.

    Every rank must call it.
    """
    record = dict(backbone.stored)
    if backbone.tokenizer:
        record["tokens"] = backbone.tokenizer.length
    else:
        _check_images(loaded.clients, world)
    return replace(loaded, reader=loaded.reader | {"backbone": record}, scaled=True)


def describe_extraction(backbone: Backbone, world: World) -> str:
    """Return a note on how many features were computed or cached. Every rank must call it."""
    own_counts = np.array([backbone.computed_count, backbone.known_count])
    computed, known = world.aggregator.sum(EXTRACTION_COUNTS, own_counts)
    own_time = np.array([backbone.seconds, not backbone.cache.writable])
    seconds, unwritable = world.aggregator.max(EXTRACTION_TIME, own_time)
    note = (
        f"{backbone.stored['name']}: {backbone.length:,} features; {computed:,} examples computed "
        f"and {known:,} already known, in {seconds:.1f} s."
    )
    if unwritable:
        note += f" They cannot be kept in {data_home()}; set ACLMPI_DATA."
    return note


def _round_up(level: float) -> float:
    """Round a pixel value up to COARSE_BITS significant bits. A byte stays a byte."""
    mantissa, exponent = math.frexp(level)
    rounded = math.ldexp(math.ceil(mantissa * 2**COARSE_BITS), exponent - COARSE_BITS)
    return min(rounded, 255.0) if level <= 255 else rounded


def _check_images(clients: list[Client], world: World) -> None:
    with world.agreement():
        for client in clients:
            x = client.x_train
            if x.ndim != 4 or x.shape[3] not in (1, 3):
                raise InputError(
                    "model.backbone needs grey or colour images, or text, and the inputs have "
                    f"the shape {x.shape[1:]}. Remove it, or set data.text."
                )


def _first_image_shape(clients: list[Client], world: World) -> list[int]:
    """Return the shape of an image on the first rank that has any."""
    own_shape = clients[0].x_train.shape[1:] if clients else None
    shapes = world.aggregator.collect(IMAGE_SHAPE, own_shape)
    return list(next(shape for shape in shapes if shape))
