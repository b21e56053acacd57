"""Models as users would write them, and some that misbehave."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn


def normalised(shape, classes):
    return nn.Sequential(
        nn.Linear(shape[0], 16),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(16, classes),
    )


def input_statistics(shape, classes):
    return nn.Sequential(nn.BatchNorm1d(shape[0], momentum=0.5), nn.Linear(shape[0], classes))


def plain(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 16), nn.Tanh(), nn.Linear(16, classes))


def frozen(shape, classes):
    model = plain(shape, classes)
    model[0].requires_grad_(False)
    return model


def wrong_width(shape, classes):
    return nn.Linear(shape[0], classes + 1)


class Viewing(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.conv = nn.Conv2d(shape[0], 2, 3, padding=1)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(2 * shape[1] * shape[2], classes)

    def forward(self, x):
        return self.head(self.conv(x).view(len(x), -1))


class Rooted(nn.Linear):
    """Has a finite loss but a NaN gradient wherever the last input is far above its mean."""

    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)

    def forward(self, x):
        logits = super().forward(x)
        return logits + (logits.square() * (x[:, -1:] < 1.5)).add(1e-3 * (x[:, -1:] < 1.5)).sqrt()


class Faulty(nn.Linear):
    """On rank 1, 30 training passes after a checkpoint, does what FAULT says, and records when."""

    passes = 0

    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)

    def forward(self, x):
        from mpi4py import MPI

        Faulty.passes += torch.is_grad_enabled() and any(Path().glob("*/checkpoints/0*"))
        if Faulty.passes == 30 and MPI.COMM_WORLD.rank == 1 and (fault := os.environ.get("FAULT")):
            Path("fault-time").write_text(str(time.time()))
            if fault == "raise":
                raise ZeroDivisionError("planted fault")
            os.kill(os.getpid(), signal.Signals[fault])
        return super().forward(x)


class Patient(nn.Linear):
    """Slow for as long as a file named `hold` exists."""

    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)

    def forward(self, x):
        time.sleep(0.5 * Path("hold").exists())
        return super().forward(x)


def convolution_only(shape, classes):
    return nn.Sequential(
        nn.Unflatten(1, (shape[0], 1)), nn.Conv1d(shape[0], classes, 1), nn.Flatten()
    )
