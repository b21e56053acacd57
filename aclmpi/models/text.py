"""Networks for rows that end in a text's token numbers, after any other features."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from aclmpi.models.networks import Shape, mlp

PADDING, UNKNOWN, FIRST_WORD = range(3)
WIDTH, LAYERS, DENSE = 100, 2, 128


class Tokens(Protocol):
    """A text is `length` numbers below `size`."""

    @property
    def length(self) -> int: ...

    @property
    def size(self) -> int: ...


class BagOfWords(nn.Module):
    """Replaces the tokens by an input for each word, which is 1 if the text has it."""

    def __init__(self, text: Tokens) -> None:
        super().__init__()
        self.length, self.size = text.length, text.size

    def forward(self, x: Tensor) -> Tensor:
        others, numbers = x[:, : -self.length], x[:, -self.length :].long()
        present = torch.zeros((len(x), self.size), dtype=x.dtype, device=x.device)
        present = present.scatter_add(1, numbers, torch.ones_like(numbers, dtype=x.dtype))
        return torch.cat([others, present[:, FIRST_WORD:].clamp(max=1)], 1)


def bag_mlp(shape: Shape, classes: int, text: Tokens, hidden: Sequence[int]) -> nn.Module:
    width = shape[0] - text.length + text.size - FIRST_WORD
    return nn.Sequential(BagOfWords(text), *mlp((width,), classes, hidden).children())


class Lstm(nn.Module):
    """LEAF's Sent140 network. Other features join the last state, before the dense layer."""

    def __init__(self, shape: Shape, classes: int, text: Tokens) -> None:
        super().__init__()
        self.length = text.length
        self.embedding = nn.Embedding(text.size, WIDTH, padding_idx=PADDING)
        self.lstm = nn.LSTM(WIDTH, WIDTH, LAYERS, batch_first=True)
        self.dense = mlp((WIDTH + shape[0] - text.length,), classes, [DENSE])

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(x[:, -self.length :].long()))
        return self.dense(torch.cat([states[:, -1], x[:, : -self.length]], 1))
