"""The built-in networks for rows that end in a text's token numbers, after any other features."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from aclmpi.models.networks import Shape, mlp

# Token numbers.
PADDING = 0
UNKNOWN = 1
FIRST_WORD = 2

LSTM_WIDTH = 100  # of the embedding too
LSTM_LAYERS = 2
DENSE_WIDTH = 128


class Tokens(Protocol):
    """What a network needs to know of a vocabulary."""

    @property
    def length(self) -> int:
        """How many token numbers stand for one text."""

    @property
    def size(self) -> int:
        """How many different token numbers there are."""


class BagOfWords(nn.Module):
    """Replaces a row's tokens by an input for each word, which is 1 if the text has that word."""

    def __init__(self, text: Tokens) -> None:
        super().__init__()
        self.length = text.length
        self.size = text.size

    def forward(self, x: Tensor) -> Tensor:
        features, tokens = _split_row(x, self.length)
        counts = torch.zeros((len(x), self.size), dtype=x.dtype, device=x.device)
        counts = counts.scatter_add(1, tokens, torch.ones_like(tokens, dtype=x.dtype))
        present = counts[:, FIRST_WORD:].clamp(max=1)
        return torch.cat([features, present], 1)


def bag_mlp(shape: Shape, outputs: int, text: Tokens, hidden: Sequence[int]) -> nn.Module:
    """Return an MLP over a row's other features and its bag of words."""
    features = shape[0] - text.length
    words = text.size - FIRST_WORD
    dense = mlp((features + words,), outputs, hidden)
    return nn.Sequential(BagOfWords(text), *dense.children())


class Lstm(nn.Module):
    """LEAF's Sent140 network. A row's other features join the last state at the dense layer."""

    def __init__(self, shape: Shape, outputs: int, text: Tokens) -> None:
        super().__init__()
        features = shape[0] - text.length
        self.length = text.length
        self.embedding = nn.Embedding(text.size, LSTM_WIDTH, padding_idx=PADDING)
        self.lstm = nn.LSTM(LSTM_WIDTH, LSTM_WIDTH, LSTM_LAYERS, batch_first=True)
        self.dense = mlp((LSTM_WIDTH + features,), outputs, [DENSE_WIDTH])

    def forward(self, x: Tensor) -> Tensor:
        features, tokens = _split_row(x, self.length)
        states, _ = self.lstm(self.embedding(tokens))
        return self.dense(torch.cat([states[:, -1], features], 1))


def _split_row(x: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return a batch's other features, and its last `length` columns as token numbers."""
    return x[:, :-length], x[:, -length:].long()
