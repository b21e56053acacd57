"""Every config key, with its type and default. docs/config.md describes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from aclmpi.config.federated import FedConfig
from aclmpi.config.sources import SOURCES, Source, sources_by_key
from aclmpi.config.values import (
    CodeName,
    Count,
    Keyword,
    Natural,
    NonNegative,
    Positive,
    Real,
    Section,
    Several,
    expecting,
    one_of,
)

PUBLIC_SOURCES = tuple(name for name, each in SOURCES.items() if each.dealt)  # TRANSITION
LEAF_SOURCES = ("femnist", "sent140")  # TRANSITION


def _short_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class SplitConfig(Section):
    kind: Annotated[Literal["iid", "classes", "dirichlet", "planted", "natural"], Keyword] = "iid"
    classes: Count = 3
    alpha: Positive = 0.5
    groups: Annotated[
        Count | list[list[Natural] | dict[Natural, Positive]],
        expecting("a number of groups, or each group's classes, such as [[0, 1], [2, 3]]"),
    ] = 3
    dominance: Annotated[Real, Field(gt=0, le=1)] = 0.9

    @model_validator(mode="after")
    def _check(self) -> Self:
        planted = ("planted",)
        owners = {"classes": ("classes",), "alpha": ("dirichlet",)}
        self._only_with("kind", {**owners, "groups": planted, "dominance": planted})
        if isinstance(self.groups, list) and not (self.groups and all(self.groups)):
            raise ValueError("every planted group needs at least one class")
        return self


class ShiftConfig(Section):
    kind: Annotated[Literal["none", "rotation", "permutation"], Keyword] = "none"
    groups: Count = 4
    angles: Annotated[list[Real], Several] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._only_with("kind", {"angles": ("rotation",), "groups": ("rotation", "permutation")})
        if self.angles and self.groups not in (4, len(self.angles)):
            raise ValueError(f"{self.groups} groups need {self.groups} angles; or remove 'groups'")
        return self


class DataConfig(Section):
    source: Annotated[str, Keyword, one_of(SOURCES)]
    path: Path | None = None
    evaluate: Annotated[Literal["test", "validation"], Keyword] = "test"
    crop: Count | None = None
    clients: Count = 20
    samples: Count | None = None
    test_samples: Count | None = None
    sizes: Annotated[
        Literal["equal"] | Positive | Annotated[list[Count], Field(min_length=1)],
        expecting("equal, a Dirichlet concentration, or a list of sizes"),
    ] = "equal"
    min_size: Count = 1
    split: Annotated[SplitConfig, _short_for("kind")] = SplitConfig()
    shift: Annotated[ShiftConfig, _short_for("kind")] = ShiftConfig()
    coarse: bool = False
    task: Annotated[str, Keyword] = "auto"  # checked by tasks/registry.py
    label: str | None = None
    event: str | None = None
    client: str | None = None
    subject: str | None = None
    text: str | None = None
    tokens: Annotated[Count, Field(le=4096)] | None = None
    test_column: str | None = None
    test_share: Annotated[Real, Field(gt=0, le=0.9)] = 0.25
    ignore: Annotated[list[str], Several] = []
    numeric: Annotated[list[str], Several] = []
    categorical: Annotated[list[str], Several] = []
    missing: Annotated[list[str], Several] = []
    min_count: Count = 2
    decimal: Annotated[Literal["point", "comma"] | None, Keyword] = None
    header: bool = True
    sheet: str | None = None
    match_case: bool = False
    image_size: Annotated[Count, Field(ge=8, le=1024)] = 32

    @model_validator(mode="before")
    @classmethod
    def _table_by_default(cls, keys: Any) -> Any:
        return {"source": "table", **keys} if isinstance(keys, dict) and "label" in keys else keys

    @model_validator(mode="after")
    def _check(self) -> Self:
        takers = sources_by_key()
        if self.split.kind == "natural":
            del takers["split"]
        self._only_with("source", takers)
        if self.source == "table" and not self.label:
            raise ValueError("source 'table' needs 'label', the column to predict")
        roles = [name.casefold() for name in self.roles]
        if len(set(roles)) < len(roles):
            raise ValueError(
                "'label', 'event', 'client', 'subject' and 'test_column' must be different columns"
            )
        taken = [*roles, *map(str.casefold, self.ignore + self.numeric + self.categorical)]
        if self.text and self.text.casefold() in taken:
            raise ValueError(f"'text' is '{self.text}', which another key names too; keep one")
        if self.source == "table" and self.tokens and not self.text:
            raise ValueError("'tokens' needs 'text', the column to read as text")
        if self.about_source.dealt and self.split.kind == "natural":
            raise ValueError(f"{self.source} has no natural clients; choose another split")
        if self.about_source.needs_path and self.path is None:
            raise ValueError(f"source '{self.source}' needs 'path', where its files are")
        return self

    @property
    def about_source(self) -> Source:
        """The source's entry in the table of sources."""
        return SOURCES[self.source]

    @property
    def has_text(self) -> bool:
        """Whether the examples have a text among their inputs."""
        return bool(self.text) or self.about_source.text

    @property
    def roles(self) -> list[str]:
        """The columns that are no inputs, because they say something else about a row."""
        named = (self.label, self.event, self.client, self.subject, self.test_column)
        return [name for name in named if name]


class ModelConfig(Section):
    name: Annotated[str, Field(min_length=1)] = "auto"
    hidden: Annotated[list[Count], Field(max_length=1000), Several] = [64]
    pretrained: Annotated[bool | str, Field(union_mode="left_to_right")] = False
    layer: str | None = None
    backbone: Annotated[
        Annotated[str, Field(pattern="^(timm|hf):.")] | None,
        expecting("timm:NAME or hf:OWNER/NAME"),
    ] = None


class ModelShare(ModelConfig):
    name: Annotated[str, Field(min_length=1)]
    share: Positive | None = None
    clients: Annotated[list[str], Several] = []


class AclcConfig(Section):
    gamma: Positive = 1.0
    beta: Annotated[Real, Field(gt=1)] = 1.1
    t: Annotated[Real, Field(gt=2)] = 2.1
    epsilon: Annotated[Real, Field(gt=0, lt=1)] = 0.25


class PlanConfig(Section):
    groups: Annotated[Count | Literal["auto"], expecting("a whole number, or auto")] = "auto"
    divergence: Annotated[
        Literal["label-js", "joint", "conditional", "gradient"] | CodeName,
        expecting("label-js, joint, conditional, gradient, or module:Class"),
    ] = "label-js"
    given: dict[str, Annotated[list[str], Field(min_length=1), Several]] | None = None
    pooling: Annotated[Literal["auto", "partial", "groups"], Keyword] = "auto"
    capacity: Annotated[
        Positive | Literal["auto", "theory"], expecting("a positive number, auto or theory")
    ] = 6.0
    features: Annotated[Literal["random", "learned", "pretrained"], Keyword] = "random"
    solver: Annotated[Literal["auto", "mosek", "scs"], Keyword] = "auto"
    weights: Annotated[Literal["closed-form", "conic"], Keyword] = "closed-form"
    planner: Annotated[Literal["auto", "sdp", "large"], Keyword] = "auto"
    aclc: AclcConfig = AclcConfig()


class TrainConfig(Section):
    steps: Count = 500
    batch: Annotated[Count, Field(le=2**16)] = 32
    optimizer: Annotated[Literal["sgd", "adamw"], Keyword] = "sgd"
    lr: Positive = 0.05
    momentum: Annotated[Real, Field(ge=0, lt=1)] = 0.9
    schedule: Annotated[Literal["cosine", "constant"], Keyword] = "cosine"
    weight_decay: Annotated[
        NonNegative | Literal["auto"], expecting("a number from 0 up, or auto")
    ] = 0.0
    gradient: Annotated[Literal["sampled", "exact"], Keyword] = "sampled"
    augment: Annotated[list[Annotated[Literal["flip", "crop"], Keyword]], Several] = []
    loss: Annotated[CodeName | None, expecting("module:function")] = None
    patience: Natural | None = None
    label_prior: bool = False
    finetune_steps: Count = 100
    finetune_lr: Positive | None = None
    evaluations: Annotated[Count, Field(le=1000)] = 1
    device: Annotated[Literal["auto", "cpu", "cuda"], Keyword] = "auto"
    precision: Annotated[Literal["fp32", "bf16"], Keyword] = "fp32"
    placement: Annotated[Literal["auto", "fixed"], Keyword] = "auto"
    stack: bool = False
    local_steps: Count = 1
    overlap: bool = False
    checkpoint_seconds: NonNegative = 300.0


class PrivacyConfig(Section):
    epsilon: Annotated[Real, Field(gt=0, le=1000)]
    delta: Annotated[Real, Field(ge=1e-12, lt=1)] = 1e-5
    unit: Annotated[Literal["example", "client"], Keyword] = "example"
    # BaseModel has a method of that name.
    known: Annotated[
        Literal["from-data"] | dict[str, Annotated[list[str], Several]],
        expecting("from-data, or a list for each column, such as {age: [18, 100], sex: [f, m]}"),
        Field(alias="schema"),
    ] = {}


class Config(Section):
    seed: Natural = 0
    data: Annotated[DataConfig, _short_for("source")]
    model: Annotated[ModelConfig, _short_for("name")] = ModelConfig()
    models: list[Annotated[ModelShare, _short_for("name")]] = []
    methods: Annotated[list[Annotated[str, Keyword]], Field(min_length=1), Several] = [
        "local",
        "centralized",
        "auto",
    ]
    plan: PlanConfig = PlanConfig()
    train: TrainConfig = TrainConfig()
    fed: FedConfig = FedConfig()
    privacy: PrivacyConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _private_methods(cls, keys: Any) -> Any:
        if not isinstance(privacy := keys.get("privacy"), dict):
            return keys
        by_client = str(privacy.get("unit")).strip().lower() == "client"
        return {"methods": ["fedavg" if by_client else "auto"], **keys}

    @model_validator(mode="after")
    def _check(self) -> Self:
        data, backbone = self.data, self.model.backbone
        if any(entry.backbone for entry in self.models):
            raise ValueError("a backbone serves all of 'models'; name it in model.backbone")
        if not backbone and data.source != "images" and data.image_size != 32:
            raise ValueError(
                f"data.image_size has no effect with source '{data.source}'; remove it, or use "
                "source images or a model.backbone"
            )
        if backbone and (data.crop or self.train.augment):
            raise ValueError(
                "a backbone's features are computed once, so data.crop and train.augment cannot "
                "change its images; remove them"
            )
        if backbone and data.source == "table" and not data.text:
            raise ValueError("model.backbone needs images or text; name a column in data.text")
        return self

    @property
    def anonymous(self) -> bool:
        """Whether a run keeps no score of a single client or example."""
        return bool(self.privacy and self.privacy.unit == "client")

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)
