"""Models as users would write them, and some that misbehave."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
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


def large_frozen(shape, classes):
    """Has a megabyte of frozen weights, which are other ones each time."""
    first, second = nn.Linear(shape[0], 512), nn.Linear(512, 512)
    body = nn.Sequential(first, second, nn.Tanh()).requires_grad_(False)
    first.weight.copy_(torch.from_numpy(np.random.default_rng().normal(size=first.weight.shape)))
    return nn.Sequential(*body, nn.Linear(512, classes))


class Counting(nn.Linear):
    """Counts its training passes in a frozen parameter."""

    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)
        self.passes = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, x):
        self.passes.data += self.training
        return super().forward(x)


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


def ending_in(last):
    return lambda shape, classes: nn.Sequential(plain(shape, classes), last)


softmax, sigmoid = ending_in(nn.Softmax(1)), ending_in(nn.Sigmoid())
log_softmax, logits = ending_in(nn.LogSoftmax(1)), ending_in(nn.Identity())


def frozen_statistics(shape, classes):
    first, second = nn.BatchNorm1d(shape[0]).requires_grad_(False), nn.BatchNorm1d(shape[0]).eval()
    for layer in (first, second):
        layer.running_mean.fill_(0.3)
    return nn.Sequential(first, second, nn.BatchNorm1d(shape[0]), nn.Linear(shape[0], classes))


class Projected(nn.Linear):
    """Has random constants that `state_dict` leaves out."""

    def __init__(self, shape, classes):
        super().__init__(16, classes)
        unseeded = np.random.default_rng()
        self.shift = torch.tensor(unseeded.normal(size=16), dtype=torch.float32)
        projection = torch.tensor(unseeded.normal(size=(shape[0], 16)) / 3, dtype=torch.float32)
        self.register_buffer("projection", projection, persistent=False)
        self.order, self.scale = random.sample(range(16), 16), 1 + np.random.rand()

    def forward(self, x):
        return super().forward(
            (x @ self.projection + self.shift).tanh()[:, self.order] * self.scale
        )


class Forgetful(nn.Linear):
    """Counts its training passes in a plain number, and answers by that."""

    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)
        self.passes = 0

    def forward(self, x):
        self.passes += self.training
        return super().forward(x) * (1 + self.passes / 10)


class Noisy(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)

    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.5))


class Tied(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.one, self.another = nn.Linear(shape[0], shape[0]), nn.Linear(shape[0], shape[0])
        self.another.weight, self.head = self.one.weight, nn.Linear(shape[0], classes)

    def forward(self, x):
        return self.head(self.another(self.one(x).tanh()).tanh())


class Binned(nn.Module):
    def __init__(self, shape, classes, sparse=True):
        super().__init__()
        self.table = nn.Embedding(7 * shape[0], classes, sparse=sparse)

    def forward(self, x):
        return self.table(x.round().clamp(-3, 3).long() + 3 + 7 * torch.arange(x.shape[1])).sum(1)


def densely_binned(shape, classes):
    return Binned(shape, classes, sparse=False)


class Recurrent(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.cell = nn.GRU(1, classes, batch_first=True)

    def forward(self, x):
        return self.cell(x[..., None])[0].sum(1)


class Branching(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)

    def forward(self, x):
        return super().forward(x if x.abs().max() < 100 else x / 100)


def with_dropout(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 16), nn.Dropout(0.5), nn.Linear(16, classes))
