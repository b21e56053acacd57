"""`model.backbone`: a frozen pretrained network that turns images or texts into features."""

import hashlib
import time
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from aclmpi.config import DataConfig
from aclmpi.data.features.cache import FeatureCache, example_key
from aclmpi.data.features.fetching import fetch_backbone, fetch_on_every_host
from aclmpi.data.home import data_home
from aclmpi.data.schema import Range
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.models.backbones import Framing, ImageBackbone, TextBackbone, Tokenizer
from aclmpi.plugins import blamed
from aclmpi.seeding import stream

BATCH_TEXTS = 32
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**23}
MIN_BATCH_IMAGES = 4
# Examples in a file of the cache, and so the most that a killed job must compute again.
CACHE_FILE_ROWS = 2048
CACHE_NAME_LENGTH = 24
TRIAL_TEXT = "A short text, to try it on."
FINGERPRINT_LENGTH = 16
# How far a feature may be from itself, as on another kind of processor.
FEATURE_TOLERANCE = 2e-3


class Backbone:
    """Computes the features of images or texts, each scaled to length 1.

    `stored` is all that decides the features, and a run keeps it in its encoding's `reader`:

        name, revision   of the model
        takes            "images" or "text"
        size             the side of an image or the most tokens; None for the model's own
        follows_library  whether it prepares and pools as its library does, if that is unusual
        tuned            whether it gets adapters; the examples then stay pixels or tokens
        fingerprint      some features of a made-up example
        levels, shape    of the images, once they are known: black and white, and their shape
    """

    def __init__(self, stored: dict[str, Any], folder: Path, device: torch.device) -> None:
        self.stored = stored
        self.device = device
        self.for_text: bool = stored["takes"] == "text"
        self.is_tuned: bool = stored.get("tuned", False)
        self.caches = False  # whether `encode` looks in the feature cache, and adds to it
        # Whether each text is a batch of its own. Padding to another's length changes the rounding
        # of a text's features. Images in one batch never affect each other.
        self.isolates_texts = False
        # What `encode` has done so far, for a note to the user.
        self.computed_count = 0
        self.known_count = 0
        self.seconds = 0.0

        name = stored["name"]
        follows_library = stored["follows_library"]
        advice = f"It must be a model for {stored['takes']}, of that size, in safetensors files."
        # Building a network draws random weights, which must not move the run's own stream.
        with blamed(f"The backbone {name}", advice), torch.random.fork_rng([]):
            self.tokenizer = Tokenizer(folder, stored["size"]) if self.for_text else None
            self.network: ImageBackbone | TextBackbone
            if self.for_text:
                self.network = TextBackbone(folder, follows_library=follows_library)
            else:
                side = stored["size"]
                self.network = ImageBackbone(name, folder, side, follows_library=follows_library)
            self.network.to(device)
            once, again = (self._compute([self._trial_example()])[0] for _ in range(2))
        self.length: int = len(once)
        if not np.allclose(once, again, atol=FEATURE_TOLERANCE):
            raise InputError(
                f"The backbone {name} gives other features each time, or some that are NaN. Use "
                "another model."
            )
        self.fingerprint = once[:FINGERPRINT_LENGTH].astype(float).round(6).tolist()
        if "levels" in stored:
            self.set_levels(stored["levels"])

    @property
    def text_encoder(self) -> "Tokenizer | Backbone":
        """What turns texts into the rows that a run stores: tokens, or else features."""
        assert self.tokenizer
        return self.tokenizer if self.is_tuned else self

    @property
    def framing(self) -> Framing | None:
        """The part of an image that the network sees, or None if it takes text."""
        return self.network.framing if isinstance(self.network, ImageBackbone) else None

    @cached_property
    def cache(self) -> FeatureCache:
        """The cache for these very settings. For images, the levels must have been set."""
        settings = {key: self.stored.get(key) for key in ("revision", "levels", "follows_library")}
        size = self.tokenizer.length if self.tokenizer else self.framing
        name = hashlib.sha256(f"{settings} {size}".encode()).hexdigest()[:CACHE_NAME_LENGTH]
        return FeatureCache(data_home() / "features" / name)

    def set_levels(self, levels: Range) -> None:
        """Take these two pixel values as black and white."""
        assert isinstance(self.network, ImageBackbone)
        black, white = levels
        self.network.levels = (black, white)
        self.stored["levels"] = [black, white]

    def encode(self, examples: Collection[Any]) -> np.ndarray:
        """Return the features of texts or images, as float32 (n, `length`).

        Equal examples are computed once, and those in the cache not at all.
        """
        began = time.perf_counter()
        keys = [example_key(example) for example in examples]
        features = self.cache.find(keys) if self.caches else {}
        unknown = {
            key: example for key, example in zip(keys, examples, strict=True) if key not in features
        }
        features.update(self._compute_and_cache(unknown))

        self.computed_count += len(unknown)
        self.known_count += len(keys) - len(unknown)
        self.seconds += time.perf_counter() - began
        rows = [features[key] for key in keys]
        return np.array(rows, np.float32).reshape(len(keys), self.length)

    def _compute_and_cache(self, examples: dict[bytes, Any]) -> dict[bytes, np.ndarray]:
        """Return the features of each example by its key."""
        # Texts of about one length need little padding in their batch.
        shortest_first = sorted(examples, key=lambda key: len(examples[key]))
        features: dict[bytes, np.ndarray] = {}
        for start in range(0, len(shortest_first), CACHE_FILE_ROWS):
            keys = shortest_first[start : start + CACHE_FILE_ROWS]
            rows = self._compute([examples[key] for key in keys])
            features.update(zip(keys, rows, strict=True))
            if self.caches:
                self.cache.add(keys, rows)
        return features

    @torch.no_grad()
    def _compute(self, examples: Sequence[Any]) -> np.ndarray:
        """Run the network over the examples, batch by batch."""
        batch_size = self._batch_size()
        parts = []
        for start in range(0, len(examples), batch_size):
            batch = examples[start : start + batch_size]
            x = self.tokenizer.encode(batch) if self.tokenizer else np.stack(batch)
            features = self.network(torch.from_numpy(x).to(self.device)).float()
            parts.append(nn.functional.normalize(features, dim=1).cpu())
        return torch.cat(parts).numpy()

    def _batch_size(self) -> int:
        if self.framing is None:
            return 1 if self.isolates_texts else BATCH_TEXTS
        return max(MIN_BATCH_IMAGES, BATCH_PIXELS[self.device.type] // self.framing.side**2)

    def _trial_example(self) -> str | np.ndarray:
        """Return any example that the network takes, to see that it works and how wide it is."""
        if self.framing is None:
            return TRIAL_TEXT
        side = self.framing.side
        return stream(0, "trial image").integers(256, size=(side, side, 3), dtype=np.uint8)


def load_backbone(
    name: str,
    config: DataConfig,
    world: World,
    device: torch.device,
    *,
    tuned: bool = False,
    follows_library: bool = True,
) -> Backbone:
    """Return the named backbone, set up for this data. Every rank must call it."""
    snapshot = fetch_on_every_host(name, world)
    if config.has_text:
        takes, size = "text", config.tokens
    else:
        takes, size = "images", config.chosen_image_size
    stored = {"name": name, "revision": snapshot.revision, "takes": takes, "size": size}
    stored |= {"follows_library": follows_library, "tuned": tuned}
    with world.agreement():
        backbone = Backbone(stored, snapshot.folder, device)
    stored["fingerprint"] = backbone.fingerprint
    return backbone


def reload_backbone(stored: dict[str, Any]) -> Backbone:
    """Return the backbone that a finished run used, on the CPU. Refuse one that has changed."""
    snapshot = fetch_backbone(stored["name"], stored["revision"])
    backbone = Backbone(stored, snapshot.folder, torch.device("cpu"))
    found = backbone.fingerprint
    expected = stored.get("fingerprint", found)
    if len(found) != len(expected) or not np.allclose(found, expected, atol=FEATURE_TOLERANCE):
        raise InputError(
            f"The backbone {stored['name']} is not the one that this run was trained with: it "
            f"gives other features. Restore its files in {snapshot.folder}, or the versions of "
            "timm and transformers that the run had."
        )
    return backbone
