"""The keys of `data`, with their types and defaults. docs/config.md describes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, model_validator

from aclmpi.config.sources import DATASET, SOURCES, Source, kind_of_source, sources_by_key
from aclmpi.config.values import (
    Count,
    Keyword,
    Natural,
    Positive,
    Real,
    Section,
    Several,
    expecting,
    one_of,
    short_for,
)


class SplitConfig(Section):
    """How a public set is dealt out: which classes each client gets."""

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
        takers: dict[str, tuple[str, ...]] = {
            "classes": ("classes",),
            "alpha": ("dirichlet",),
            "groups": ("planted",),
            "dominance": ("planted",),
        }
        self._only_with("kind", takers)
        if isinstance(self.groups, list) and not (self.groups and all(self.groups)):
            raise ValueError("every planted group needs at least one class")
        return self


class ShiftConfig(Section):
    """How groups of simulated clients differ: in their images' angle, or in their labels."""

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
    """Where the examples are, what is predicted, and how they divide among clients."""

    source: Annotated[str, Keyword, one_of(SOURCES, or_code=True)]
    path: Path | None = None
    expect: Annotated[list[str], Several] = []
    evaluate: Annotated[Literal["test", "validation"], Keyword] = "test"
    crop: Count | None = None
    scale: bool = True
    memory: Annotated[
        Annotated[ByteSize, Field(ge=2**20)] | None,
        expecting("a size of 1 MiB or more, with its unit, such as 4 GiB"),
    ] = None

    # For public sets.
    clients: Count = 20
    samples: Count | None = None
    test_samples: Count | None = None
    sizes: Annotated[
        Literal["equal"] | Positive | Annotated[list[Count], Field(min_length=1)],
        expecting("equal, a Dirichlet concentration, or a list of sizes"),
    ] = "equal"
    min_size: Count = 1
    split: Annotated[SplitConfig, short_for("kind")] = SplitConfig()
    shift: Annotated[ShiftConfig, short_for("kind")] = ShiftConfig()
    coarse: bool = False

    # Mostly for tables.
    task: Annotated[str, Keyword] = "auto"  # checked by tasks/registry.py
    label: str | None = None
    ties: Literal["grouped", "exact"] = "grouped"  # of the times to an event
    bounds: Annotated[
        Literal["auto", "none"] | Annotated[list[float], Field(min_length=2, max_length=2)],
        expecting("auto, none, or [lowest, highest], such as [0, .inf]"),
    ] = "auto"
    event: str | None = None
    event_value: str | None = None
    client: str | None = None
    subject: str | None = None
    text: str | None = None
    tokens: Annotated[Count, Field(le=4096)] | None = None
    test_column: str | None = None
    test_share: Annotated[Real, Field(ge=0, le=0.9)] = 0.25
    ignore: Annotated[list[str], Several] = []
    numeric: Annotated[list[str], Several] = []
    categorical: Annotated[list[str], Several] = []
    missing: Annotated[list[str], Several] = []
    min_count: Count = 2
    max_categories: Annotated[Count, Field(ge=100, le=1_000_000)] = 100_000
    dates: Annotated[Literal["auto", "day-first", "month-first", "ignore"], Keyword] = "auto"
    outliers: Annotated[Literal["missing", "keep"], Keyword] = "missing"
    decimal: Annotated[Literal["point", "comma"] | None, Keyword] = None
    header: bool = True
    sheet: str | None = None
    match_case: bool = False
    # None, the default for a Dataset, leaves its images at their own size.
    image_size: Annotated[Count, Field(ge=8, le=1024)] | None = 32

    @model_validator(mode="before")
    @classmethod
    def _table_by_default(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and "label" in keys:
            return {"source": "table", **keys}
        return keys

    @model_validator(mode="before")
    @classmethod
    def _own_image_size_by_default(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and kind_of_source(str(keys.get("source"))) == DATASET:
            return {"image_size": None, **keys}
        return keys

    @model_validator(mode="after")
    def _check(self) -> Self:
        takers = sources_by_key()
        if self.split.kind == "natural":
            del takers["split"]
        if self.test_share == 0:  # any source can train on all of its examples
            del takers["test_share"]
        for key, kinds in takers.items():
            if self.source_kind in kinds:
                takers[key] = (self.source,)
        self._only_with("source", takers)
        if self.about_source.in_python and self.path:
            raise ValueError(f"'path' has no effect with source '{self.source}'; remove it")
        if self.crop and not self.scale:
            raise ValueError("'crop' changes inputs that 'scale: false' leaves alone; keep one")
        if self.test_share == 0 and self.evaluate == "validation":
            raise ValueError(
                "'test_share' is 0, which trains on every row, and 'evaluate' holds some out; "
                "keep one"
            )
        if self.source == "table":
            self._check_columns()
        if self.about_source.dealt and self.split.kind == "natural":
            raise ValueError(f"{self.source} has no natural clients; choose another split")
        if self.about_source.needs_path and self.path is None:
            raise ValueError(f"source '{self.source}' needs 'path', where its files are")
        return self

    def _check_columns(self) -> None:
        if not self.label:
            raise ValueError("source 'table' needs 'label', the column to predict")
        roles = [name.casefold() for name in self.roles]
        if len(set(roles)) < len(roles):
            raise ValueError(
                "'label', 'event', 'client', 'subject' and 'test_column' must be different columns"
            )
        listed = [name.casefold() for name in self.ignore + self.numeric + self.categorical]
        if self.text and self.text.casefold() in roles + listed:
            raise ValueError(f"'text' is '{self.text}', which another key names too; keep one")
        if self.event_value and not self.event:
            raise ValueError("'event_value' needs 'event', the column that has it")
        if self.tokens and not self.text:
            raise ValueError("'tokens' needs 'text', the column to read as text")

    @property
    def about_source(self) -> Source:
        """The source's entry in the table of sources."""
        return SOURCES[self.source_kind]

    @property
    def source_kind(self) -> str:
        """The source's name in that table, which is another where `source` names a function."""
        return kind_of_source(self.source)

    @property
    def chosen_image_size(self) -> int | None:
        """The size of images, if it was set."""
        return self.image_size if "image_size" in self.model_fields_set else None

    @property
    def has_text(self) -> bool:
        """Whether the examples have a text among their inputs."""
        return bool(self.text) or self.about_source.text

    @property
    def roles(self) -> list[str]:
        """The columns that are no inputs, because they say something else about a row."""
        named = (self.label, self.event, self.client, self.subject, self.test_column)
        return [name for name in named if name]
