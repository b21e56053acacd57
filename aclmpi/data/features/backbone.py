"""`model.backbone`: fetching it, and turning images or texts into its features."""

import hashlib
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from aclmpi.config import Config
from aclmpi.data.clients import LoadedClients
from aclmpi.data.features.cache import FeatureCache
from aclmpi.data.home import data_home
from aclmpi.distributed.world import World
from aclmpi.errors import InputError
from aclmpi.models.backbones import Framing, ImageBackbone, TextBackbone, repository
from aclmpi.plugins import blamed, brief
from aclmpi.storage.files import checksum

FILES = ["*.json", "model*.safetensors", "*.txt", "*.model"]
BATCH_TEXTS, BATCH_PIXELS = 32, {"cpu": 2**18, "cuda": 2**23}
# Examples in a file of the cache, and so the most that a killed job must compute again.
FILE_ROWS = 2048


def fetched(name: str, revision: str | None = None) -> tuple[Path, str]:
    """Its folder and its revision. A folder of the user's has the hash of its files as that."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    if (folder := Path(source := repository(name))).is_absolute():
        files = sorted(path for pattern in FILES for path in folder.glob(pattern))
        found = hashlib.sha256(str([checksum(path) for path in files]).encode()).hexdigest()[:40]
        if not files or revision not in (None, found):
            problem = "other files than this run was trained on" if files else "no model's files"
            raise InputError(f"model.backbone: {folder} holds {problem}. Copy the model there.")
        return folder, found
    try:
        with disable_progress_bars():
            folder = Path(snapshot_download(source, revision=revision, allow_patterns=FILES))
    except Exception as error:
        raise InputError(
            f"Could not download the backbone {name} ({brief(error)}). Check the name; on a node "
            "without internet, copy the Hugging Face cache there first."
        ) from None
    return folder, folder.name


class Backbone:
    """Features are scaled to length 1. `length` and `encoded` are as a `Vocabulary`'s."""

    def __init__(self, stored: dict[str, Any], folder: Path, device: torch.device) -> None:
        """`stored` is all that decides the features; a run keeps it in its reader."""
        self.stored, self.device, self.for_text = stored, device, stored["takes"] == "text"
        self.cache: FeatureCache | None = None
        self.computed = self.found = 0
        self.seconds = 0.0
        advice = f"It must be a model for {stored['takes']}, of that size, in safetensors files."
        with blamed(f"The backbone {stored['name']}", advice), torch.random.fork_rng([]):
            kind = TextBackbone if self.for_text else ImageBackbone
            self.network: nn.Module = kind(folder, stored["size"]).to(device)
            side = self.framing.side if self.framing else 0
            example = ["a"] if self.for_text else np.zeros((1, side, side, 3), np.uint8)
            self.length: int = self._computed(example).shape[1]
        if "levels" in stored:
            self.see(stored["levels"])

    @classmethod
    def of_run(cls, stored: dict[str, Any]) -> "Backbone":
        return cls(stored, fetched(stored["name"], stored["revision"])[0], torch.device("cpu"))

    @classmethod
    def for_config(cls, config: Config, world: World, device: torch.device) -> "Backbone":
        """Collective. Rank 0 settles the revision, and one rank of each host downloads it."""
        name, data = config.model.backbone or "", config.data
        revision = world.on_root(lambda: fetched(name)[1])
        place, _ = world.on_this_host(None)
        with world.agreement():
            folder = fetched(name, revision)[0] if place == 0 else None
        folder = world.on_this_host(folder)[1][0]
        assert folder
        size = data.image_size if "image_size" in data.model_fields_set else None
        stored = {"name": name, "revision": revision, "takes": "images", "size": size}
        if data.text or data.source == "sent140":
            stored |= {"takes": "text", "size": data.tokens}
        with world.agreement():
            return cls(stored, folder, device)

    @property
    def framing(self) -> Framing | None:
        return self.network.framing if isinstance(self.network, ImageBackbone) else None

    def see(self, levels: list[float]) -> None:
        """Take these values as black and white."""
        assert isinstance(self.network, ImageBackbone)
        self.network.levels, self.stored["levels"] = (levels[0], levels[1]), levels

    def use_cache(self) -> None:
        settings = {key: self.stored.get(key) for key in ("revision", "levels")}
        sized = self.framing or getattr(self.network, "tokens", None)
        name = hashlib.sha256(f"{settings} {sized}".encode()).hexdigest()[:24]
        self.cache = FeatureCache(data_home() / "features" / name)

    def encoded(self, examples: Collection[Any]) -> np.ndarray:
        began, items = time.perf_counter(), list(examples)
        keys = [_key(item) for item in items]
        known = self.cache.find(keys) if self.cache else {}
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in known}
        order = sorted(new, key=lambda key: len(new[key]))  # texts of a length need little padding
        for start in range(0, len(order), FILE_ROWS):
            part = order[start : start + FILE_ROWS]
            features = self._computed([new[key] for key in part])
            known.update(zip(part, features, strict=True))
            if self.cache:
                self.cache.add(part, features)
        self.computed, self.found = self.computed + len(new), self.found + len(keys) - len(new)
        self.seconds += time.perf_counter() - began
        return np.array([known[key] for key in keys], np.float32).reshape(len(keys), self.length)

    def _computed(self, items: Any) -> np.ndarray:
        size = BATCH_TEXTS
        if self.framing:
            size = max(4, BATCH_PIXELS[self.device.type] // self.framing.side**2)
        parts = []
        with torch.no_grad():
            for start in range(0, len(items), size):
                batch = items[start : start + size]
                batch = (
                    batch if self.for_text else torch.from_numpy(np.stack(batch)).to(self.device)
                )
                parts.append(nn.functional.normalize(self.network(batch).float(), dim=1).cpu())
        return torch.cat(parts).numpy()


def _key(item: str | np.ndarray) -> bytes:
    if isinstance(item, str):
        return hashlib.sha256(item.encode(errors="backslashreplace")).digest()[:16]
    return hashlib.sha256(f"{item.shape} {item.dtype}".encode() + item.tobytes()).digest()[:16]


def with_features(held: LoadedClients, backbone: Backbone, world: World) -> LoadedClients:
    """Collective. Images are replaced by their features; a source has done so for its texts."""
    if not backbone.for_text:
        with world.agreement():
            for client in held.clients:
                if client.x_train.ndim != 4 or client.x_train.shape[3] not in (1, 3):
                    raise InputError(
                        "model.backbone needs grey or colour images, or text, and the inputs have "
                        f"the shape {client.x_train.shape[1:]}. Remove it, or set data.text."
                    )
        shapes = world.public.allgather([c.x_train.shape[1:] for c in held.clients[:1]])
        backbone.stored["shape"] = list(next(own[0] for own in shapes if own))
        parts = [x for client in held.clients for x in (client.x_train, client.x_test)]
        features = backbone.encoded([image for x in parts for image in x])
        own = iter(np.split(features, np.cumsum([len(x) for x in parts])))
        clients = [c._replace(x_train=next(own), x_test=next(own)) for c in held.clients]
        held = replace(held, clients=clients)
    reader = held.reader | {"backbone": backbone.stored | {"width": backbone.length}}
    # Another rank would have to compute the features again, and might round them otherwise.
    return replace(held, movable=False, scaled=False, reader=reader)


def usual_levels(held: LoadedClients, world: World) -> list[float]:
    """Collective: black and white. That is 0 and 1, or 0 and 255, where the pixels suit those."""
    ranges = [[-float(c.x_train.min()), c.x_train.max()] for c in held.clients]
    low, high = world.max(np.max([[-np.inf] * 2, *ranges], 0)) * [-1, 1]
    if low >= 0 and (high <= 1 or 64 <= high <= 255 or low == high):
        return [0.0, 1.0 if high <= 1 else 255.0]
    return [float(low), float(high) + (low == high)]


def cache_note(backbone: Backbone, world: World) -> str:
    """Collective."""
    computed, found = world.sum(np.array([backbone.computed, backbone.found]))
    failed = not (backbone.cache and backbone.cache.writable)
    seconds, failed = world.max(np.array([backbone.seconds, failed]))
    return (
        f"{backbone.stored['name']}: {backbone.length:,} features; {computed:,} examples computed "
        f"and {found:,} already known, in {seconds:.1f} s."
    ) + f" They cannot be kept in {data_home()}; set ACLMPI_DATA." * bool(failed)
