"""The study file: experiments, the runs that each needs, and what was published of them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, ValidationError, model_validator

from aclmpi.config import Config, load_config
from aclmpi.config.loading import read_yaml
from aclmpi.config.values import NonNegative, Section
from aclmpi.errors import InputError, suggest
from aclmpi.methods.checks import check_methods
from aclmpi.methods.registry import method_of

# Also a folder's name.
Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,79}$")]


class _Entry(Section):
    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, keys: Any) -> Any:
        """As in a config, a key may be in any letter case, and one left blank is not set."""
        if not isinstance(keys, dict):
            return {} if keys is None else keys
        tidied = {str(k).strip().lower(): value for k, value in keys.items() if value is not None}
        for key in tidied.keys() - cls.model_fields.keys():
            raise ValueError(f"unknown key '{key}'. {suggest(key, cls.model_fields)}")
        return tidied


class ArmEntry(_Entry):
    label: str = ""
    set: list[str] = []
    short: list[str] = []


class Claim(_Entry):
    """That `method` beats `against`; or, with `within`, is at most so many points behind it."""

    method: str
    against: str
    within: NonNegative = 0.0


class ExperimentEntry(_Entry):
    config: Path
    title: str = ""
    note: str = ""
    short: list[str] = []
    arms: Annotated[dict[Name, ArmEntry], Field(min_length=1)] = {"main": ArmEntry()}
    published: dict[str, str] = {}
    claims: list[Claim] = []


class StudyFile(_Entry):
    title: str = ""
    experiments: Annotated[dict[Name, ExperimentEntry], Field(min_length=1)]


class Arm(NamedTuple):
    """One run for each seed. `rows` has the table's name for each of its methods."""

    folder: Path  # below the study's
    config: Config
    rows: dict[str, str]

    def run(self, seed: int) -> tuple[Config, Path]:
        seed += self.config.seed
        return self.config.model_copy(update={"seed": seed}), self.folder / f"seed-{seed}"


class Experiment(NamedTuple):
    name: str
    entry: ExperimentEntry
    arms: list[Arm]
    shortened: bool


class Study(NamedTuple):
    path: Path
    title: str
    experiments: list[Experiment]
    overrides: Sequence[str]


def load_study(path: Path, short: bool, overrides: Sequence[str]) -> Study:
    """Every config is checked now, so that none fails for a typing mistake hours later."""
    tree = read_yaml(path)
    if isinstance(tree, dict) and "data" in (str(key).strip().lower() for key in tree):
        name = re.sub(r"[^a-z0-9]+", "-", path.stem.lower()).strip("-")[:80] or "config"
        tree = {"experiments": {name: {"config": Path(path.name), "title": path.stem}}}
    try:
        file = StudyFile.model_validate(tree)
    except ValidationError as error:
        raise InputError(f"{path}: {_explain(error)}") from None
    experiments = []
    for name, entry in file.experiments.items():
        try:
            experiments.append(_experiment(name, entry, path.parent, short, overrides))
        except InputError as error:
            raise InputError(f"{path}, experiment {name}: {error}") from None
    return Study(path, file.title or path.stem, experiments, overrides)


def _experiment(
    name: str, entry: ExperimentEntry, base: Path, short: bool, overrides: Sequence[str]
) -> Experiment:
    shortened = short and bool(entry.short or any(arm.short for arm in entry.arms.values()))
    arms: list[Arm] = []
    rows: list[str] = []
    for arm_name, arm in entry.arms.items():
        cuts = [*entry.short, *arm.short] if short else []
        config = load_config(base / entry.config, [*arm.set, *cuts, *overrides])
        check_methods(config)
        methods = [n for m in config.methods for n in method_of(m).outputs(m)]
        own = {m: f"{m}, {arm.label}" if arm.label else m for m in methods}
        if repeated := [row for row in own.values() if row in rows]:
            raise InputError(
                f"two arms make the row '{repeated[0]}'. Give one a label, or other methods."
            )
        rows += own.values()
        arms.append(Arm(Path(name + ".short" * shortened, arm_name), config, own))
    claimed = [row for claim in entry.claims for row in (claim.method, claim.against)]
    for row in [*entry.published, *claimed]:
        if row not in rows:
            raise InputError(f"no arm makes the row '{row}'. {suggest(row, rows)}")
    return Experiment(name, entry, arms, shortened)


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    key = ".".join(str(part) for part in first["loc"] if part != "[key]")
    if first["type"] == "missing":
        return f"'{key}' is required."
    if first["type"] == "string_pattern_mismatch":
        return f"'{key}' names a folder. Use small letters, digits, - and _."
    if first["type"] in ("model_type", "dict_type"):
        return f"{key or 'the file'} must hold keys, each as 'key: value'."
    reason = first["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    return f"{key}{': ' * bool(key)}{reason}{'.' * (reason[-1] not in '.?')}"
