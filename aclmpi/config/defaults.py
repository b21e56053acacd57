"""The keys that a config leaves open, filled in to suit the data."""

from typing import Any

import numpy as np

from aclmpi.config import Config


def suited(config: Config, shape: tuple[int, ...], examples: int) -> Config:
    """What the user set stays as it is."""
    name = config.model.name
    if name == "auto":
        name = "mlp" if len(shape) == 1 or min(shape[1:]) < 20 else "small-cnn"
    train: dict[str, Any] = {}
    names = [kind.name for kind in config.models] or [name]
    if any(each != "mlp" for each in names):
        train["lr"] = 0.005 if config.model.pretrained else 0.2 if name == "lstm" else 0.02
    if config.data.source == "table":
        batch = int(np.clip(2 ** np.ceil(np.log2(examples / 500)), 32, 512))
        steps = int(np.clip(8 * examples // batch, 200, 3000))
        train |= {"batch": batch, "steps": steps, "weight_decay": "auto", "evaluations": 10}
    elif config.data.source == "images":
        steps = int(np.clip(10 * examples // 32, 500, 3000))
        train |= {"steps": steps, "weight_decay": 5e-4, "evaluations": 5}
    if config.train.optimizer == "adamw":
        train |= {"lr": 1e-4 if config.model.pretrained else 2e-3, "weight_decay": 0.05}
    open_keys = {k: v for k, v in train.items() if k not in config.train.model_fields_set}
    model = config.model if config.models else config.model.model_copy(update={"name": name})
    return config.model_copy(
        update={"model": model, "train": config.train.model_copy(update=open_keys)}
    )
