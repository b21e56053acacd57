"""The task that every contestant reads from one folder: data, first weights and settings."""

import json
import statistics
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

WARM_UP = 2


class Task:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.settings = json.loads((self.folder / "settings.json").read_text())
        self.x, self.y = (np.load(self.folder / f"{name}.npy", mmap_mode="r") for name in "xy")

    def model(self) -> nn.Module:
        """As tutorials write it; with `tuned`, in the order and layout of aclmpi's own."""
        pooling = (
            [nn.MaxPool2d(2), nn.ReLU()] if self.settings["tuned"] else [nn.ReLU(), nn.MaxPool2d(2)]
        )
        layers = [nn.Flatten(), nn.Linear(3072, 64), nn.ReLU(), nn.Linear(64, 10)]
        if self.settings["model"] == "pfl-cnn":
            layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), *pooling, nn.Flatten()]
            layers += [nn.Linear(12544, 128), nn.ReLU(), nn.Linear(128, 10)]
        model = nn.Sequential(*layers)
        model.load_state_dict(load_file(self.folder / "first.safetensors"))
        return model.to(memory_format=torch.channels_last) if self.settings["tuned"] else model

    def client(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.tensor(self.x[number]), torch.tensor(self.y[number])

    def report(self, ends: list[float], model: nn.Module) -> None:
        """`ends` has the clock at the end of each round."""
        x, y = (torch.from_numpy(np.load(self.folder / f"test_{name}.npy")) for name in "xy")
        with torch.no_grad():
            predicted = torch.cat([model(part).argmax(1) for part in x.split(50)])
        seconds = statistics.median(np.diff(ends[WARM_UP - 1 :]))
        result = {"seconds": seconds, "accuracy": (predicted == y).float().mean().item()}
        (self.folder / "result.json").write_text(json.dumps(result))


load = cache(Task)
