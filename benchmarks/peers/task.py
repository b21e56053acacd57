"""The task that every contestant reads from one folder: data, first weights and settings."""

import json
import statistics
import time
from collections.abc import Mapping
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
        self.fed, self.name = (
            self.settings["config"]["fed"],
            self.settings["config"]["model"]["name"],
        )
        self.cohort = round(self.fed["share"] * len(self.y))
        self._ends: list[float] = []
        self._states: list[dict[str, torch.Tensor]] = []

    def model(self) -> nn.Module:
        """As tutorials write it; with `tuned`, in the order and layout of aclmpi's own."""
        pooling = (
            [nn.MaxPool2d(2), nn.ReLU()] if self.settings["tuned"] else [nn.ReLU(), nn.MaxPool2d(2)]
        )
        layers = [nn.Flatten(), nn.Linear(3072, 64), nn.ReLU(), nn.Linear(64, 10)]
        if self.name == "small-cnn":
            layers = [
                nn.Conv2d(3, 32, 3),
                *pooling,
                nn.Conv2d(32, 64, 3),
                *pooling,
                nn.Conv2d(64, 64, 3),
            ]
            layers += [nn.ReLU(), nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10)]
        if self.name == "pfl-cnn":
            layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), *pooling, nn.Flatten()]
            layers += [nn.Linear(12544, 128), nn.ReLU(), nn.Linear(128, 10)]
        model = nn.Sequential(*layers)
        model.load_state_dict(load_file(self.folder / "first.safetensors"))
        return model.to(memory_format=torch.channels_last) if self.settings["tuned"] else model

    def client(self, number: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.tensor(self.x[number]), torch.tensor(self.y[number])

    def note(self, state: Mapping[str, torch.Tensor]) -> None:
        """The end of a round. Models are scored later, so that scoring is not timed."""
        self._ends.append(time.perf_counter())
        if self.settings["target"] or len(self._ends) == self.fed["rounds"]:
            self._states.append({name: value.detach().clone() for name, value in state.items()})

    def report(self) -> None:
        x, y, priors = (
            torch.from_numpy(np.load(self.folder / f"{n}.npy"))
            for n in ("test_x", "test_y", "priors")
        )
        model, target = self.model(), self.settings["target"] or np.inf
        result = {"seconds": statistics.median(np.diff(self._ends[WARM_UP - 1 :]))}
        result |= {"rounds": None, "rounds_with_prior": None}
        for number, state in enumerate(self._states, 1):
            model.load_state_dict(state)
            with torch.no_grad():
                logits = torch.cat([model(part) for part in x.flatten(0, 1).split(50)]).unflatten(
                    0, y.shape
                )
            for key, prior in (("rounds_with_prior", priors[:, None]), ("rounds", 0)):
                result["accuracy"] = ((logits + prior).argmax(2) == y).float().mean().item()
                result[key] = result[key] or (number if result["accuracy"] >= target else None)
            if result["rounds"] and result["rounds_with_prior"]:
                break
        (self.folder / "result.json").write_text(json.dumps(result))


load = cache(Task)
