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
from aclmpi.models.backbones import Framing, ImageBackbone, TextBackbone
from aclmpi.plugins import blamed

BATCH_TEXTS = 32
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**23}
MIN_BATCH_IMAGES = 4
# Examples in a file of the cache, and so the most that a killed job must compute again.
CACHE_FILE_ROWS = 2048
CACHE_NAME_LENGTH = 24


class Backbone:
    """Computes the features of images or texts, each scaled to length 1.

    `stored` is all that decides the features, and a run keeps it in its encoding's `reader`:

        name, revision   of the model
        takes            "images" or "text"
        size             the side of an image or the most tokens; None for the model's own
        levels, shape    of the images, once they are known: black and white, and their shape
    """

    def __init__(self, stored: dict[str, Any], folder: Path, device: torch.device) -> None:
        self.stored = stored
        self.device = device
        self.for_text: bool = stored["takes"] == "text"
        self.caches = False  # whether `encode` looks in the feature cache, and adds to it
        # Whether each text is a batch of its own. Padding to another's length can change a text's
        # features, as in a model that pads in front. Images in one batch never affect each other.
        self.isolates_texts = False
        # What `encode` has done so far, for a note to the user.
        self.computed_count = 0
        self.known_count = 0
        self.seconds = 0.0

        advice = f"It must be a model for {stored['takes']}, of that size, in safetensors files."
        # Building a network draws random weights, which must not move the run's own stream.
        with blamed(f"The backbone {stored['name']}", advice), torch.random.fork_rng([]):
            network_class = TextBackbone if self.for_text else ImageBackbone
            self.network: nn.Module = network_class(folder, stored["size"]).to(device)
            self.length: int = self._compute([self._trial_example()]).shape[1]
        if "levels" in stored:
            self.set_levels(stored["levels"])

    @property
    def framing(self) -> Framing | None:
        """The part of an image that the network sees, or None if it takes text."""
        return self.network.framing if isinstance(self.network, ImageBackbone) else None

    @cached_property
    def cache(self) -> FeatureCache:
        """The cache for these very settings. For images, the levels must have been set."""
        settings = {key: self.stored.get(key) for key in ("revision", "levels")}
        size = self.framing or getattr(self.network, "tokens", None)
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
            batch: Any = examples[start : start + batch_size]
            if not self.for_text:
                batch = torch.from_numpy(np.stack(batch)).to(self.device)
            features = self.network(batch).float()
            parts.append(nn.functional.normalize(features, dim=1).cpu())
        return torch.cat(parts).numpy()

    def _batch_size(self) -> int:
        if self.framing is None:
            return 1 if self.isolates_texts else BATCH_TEXTS
        return max(MIN_BATCH_IMAGES, BATCH_PIXELS[self.device.type] // self.framing.side**2)

    def _trial_example(self) -> str | np.ndarray:
        """Return any example that the network takes, to see that it works and how wide it is."""
        if self.framing is None:
            return "a"
        return np.zeros((self.framing.side, self.framing.side, 3), np.uint8)


def load_backbone(name: str, config: DataConfig, world: World, device: torch.device) -> Backbone:
    """Return the named backbone, set up for this data. Every rank must call it."""
    snapshot = fetch_on_every_host(name, world)
    if config.has_text:
        takes, size = "text", config.tokens
    elif "image_size" in config.model_fields_set:
        takes, size = "images", config.image_size
    else:
        takes, size = "images", None
    stored = {"name": name, "revision": snapshot.revision, "takes": takes, "size": size}
    with world.agreement():
        return Backbone(stored, snapshot.folder, device)


def reload_backbone(stored: dict[str, Any]) -> Backbone:
    """Return the backbone that a finished run used, on the CPU."""
    snapshot = fetch_backbone(stored["name"], stored["revision"])
    return Backbone(stored, snapshot.folder, torch.device("cpu"))
