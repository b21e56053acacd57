"""The keys of the round-based methods. Defaults are those of FedHeNN's authors."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from aclmpi.config.values import Count, Keyword, NonNegative, Positive, Real, Section


class AlignmentConfig(Section):
    """FedHeNN's penalty on representations that differ, and the inputs that it sees."""

    eta: NonNegative = 0.01
    schedule: Annotated[Literal["sqrt", "linear", "constant"], Keyword] = "sqrt"
    kernel: Annotated[Literal["linear", "rbf"], Keyword] = "linear"
    path: Path | None = None
    size: Annotated[Count, Field(ge=4, le=20_000)] = 1000
    batch: Annotated[Count, Field(ge=4)] = 32
    every: Count = 4
    partners: bool = False


class FedConfig(Section):
    """The rounds, and what a client does in one."""

    rounds: Count = 100
    share: Annotated[Real, Field(gt=0, le=1)] = 0.1
    epochs: Annotated[Count, Field(le=1000)] = 10
    batch: Count = 10
    lr: Positive = 0.01
    momentum: Annotated[Real, Field(ge=0, lt=1)] = 0.5
    weight_decay: NonNegative = 1e-4
    mu: NonNegative = 0.01
    body_epochs: Annotated[Count, Field(le=1000)] = 1
    alignment: AlignmentConfig = AlignmentConfig()
