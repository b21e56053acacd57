"""The keys that a config leaves open, filled in to suit the data."""

from typing import Any

from aclmpi.config import Config
from aclmpi.data.federation import Federation


def suited(config: Config, federation: Federation) -> Config:
    """What the user set stays as it is."""
    shape = federation.encoding.input_shape
    name = config.model.name
    if name == "auto":
        name = "mlp" if len(shape) == 1 or min(shape[1:]) < 20 else "small-cnn"
    train: dict[str, Any] = {}
    if name != "mlp":
        train["lr"] = 0.02
    if config.model.pretrained:
        train["lr"] = 0.005
    given = config.train.model_fields_set
    return config.model_copy(
        update={
            "model": config.model.model_copy(update={"name": name}),
            "train": config.train.model_copy(
                update={k: v for k, v in train.items() if k not in given}
            ),
        }
    )
