"""From a YAML file or a mapping, and KEY=VALUE overrides, to a validated config."""

import itertools
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from aclmpi.config.schema import Config, ModelShare, PrivacyConfig
from aclmpi.errors import InputError, suggest
from aclmpi.text import decode

MAX_BYTES = 2**20
# With every alias written out.
MAX_VALUES, MAX_DEPTH = 100_000, 20
# Below these, the keys are the names of groups and columns.
USERS_KEYS = ("given", "schema")
NESTED = ("split", "shift", "aclc", "alignment")
SHORT_FORMS = {"data": "source", "model": "name", "split": "kind", "shift": "kind"}


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()
) -> Config:
    """Paths in a file are relative to that file; other paths, to the working directory."""
    if isinstance(source, Mapping):
        origin, tree, text = "the config", normalised(source, "the config"), ""
    else:
        origin, text = str(source), _text(Path(source))
        tree = _tree(text, origin)
        _anchor_paths(tree, Path(source).parent)
    for override in overrides:
        _override(tree, override)
    _anchor_paths(tree, Path.cwd())
    try:
        return Config.model_validate(_without_blanks(tree))
    except ValidationError as error:
        raise InputError(f"{origin}: {_explain(error)}{_tabs(text)}") from None


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> list[str]:
    """One phrase for each key of `old` whose value is another in `new`."""
    found = []
    for key, was in old.items():
        now = new.get(key)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            found += differences(was, now, f"{prefix}{key}.")
        elif was != now:
            found.append(f"{prefix}{key} was {was} and is now {now}")
    return found


def read_yaml(path: Path) -> Any:
    """Scalars stay text."""
    return _parse(_text(path), str(path))


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, so it is no config. Give a YAML file.")
    return decode(data, path).text


def _tree(text: str, path: str) -> dict[str, Any]:
    tree = _parse(text, path)
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no keys. The smallest config is 'data: digits'.")
    if "experiments" in tree:
        raise InputError(f"{path} is a study, not a config. Start it with 'aclmpi study'.")
    return normalised(tree, path)


class _TooLarge(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema, since YAML reads 1e-3 as text and 010 as 8."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.values, self.depth = 0, 0
        self.extents: dict[int, tuple[int, int]] = {}  # of each node: its values, and its depth

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts while it reads, since a few lines of aliases can stand for billions of values."""
        before, mark = self.values, self.peek_event().start_mark
        self.depth += 1
        alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index) if self.depth <= MAX_DEPTH else None
        self.depth -= 1
        if node and not alias:
            inner = [] if isinstance(node, yaml.ScalarNode) else node.value
            inner = itertools.chain(*inner) if isinstance(node, yaml.MappingNode) else inner
            depth = max((self.extents[id(each)][1] for each in inner), default=0)
            self.extents[id(node)] = self.values - before + 1, depth + 1
        values, depth = self.extents.get(id(node), (0, MAX_DEPTH + 1))
        self.values = before + values
        if self.depth + depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise _TooLarge(
                problem=f"it passes the limit of {MAX_VALUES:,} values, nested {MAX_DEPTH} deep, "
                "with its aliases written out. Shorten it",
                problem_mark=mark,
            )
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            name = _key(key.value)
            if name in lines:
                problem = f"the key '{name}' repeats that of line {lines[name]}; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[name] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text.replace("\N{NO-BREAK SPACE}", " ").expandtabs(4), _Loader)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        kind = "" if isinstance(error, _TooLarge) else "not valid YAML: "
        raise InputError(f"{origin}{where}: {kind}{error.problem}.{_tabs(text)}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # as of !!int x
        raise InputError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _tabs(text: str) -> str:
    lines = [n for n, line in enumerate(text.splitlines(), 1) if re.match(" *\t", line)]
    return f" Line {lines[0]} is indented with a tab; use spaces throughout." if lines else ""


def _key(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def normalised(tree: Mapping[Any, Any], origin: str, depth: int = 0) -> dict[str, Any]:
    if depth > 5:
        raise InputError(f"{origin}: keys are nested deeper than any section goes.")
    plain = {}
    for name, value in tree.items():
        key = _key(name)
        if "." in key and key.partition(".")[0] in (*Config.model_fields, *NESTED):
            section, _, rest = key.partition(".")
            raise InputError(
                f"{origin}: the key '{key}' has a dot, as only KEY=VALUE on the command line may. "
                f"Write '{section}:', and '{rest}:' indented on the line below."
            )
        if key in plain:
            raise InputError(f"{origin}: the key '{key}' is there twice. Keep one.")
        if key in SHORT_FORMS and isinstance(value, str):
            value = {SHORT_FORMS[key]: value}
        if key == "models" and isinstance(value, list):
            value = [
                normalised(v, origin, depth + 1) if isinstance(v, Mapping) else v for v in value
            ]
        if isinstance(value, Mapping):
            own = key in USERS_KEYS
            value = (
                {str(k): v for k, v in value.items()}
                if own
                else normalised(value, origin, depth + 1)
            )
        plain[key] = value
    return plain


def _without_blanks(tree: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_blanks(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if value is not None
    }


def _override(tree: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted.strip():
        raise InputError(f"'{override}' is not KEY=VALUE. Write it like train.lr=1e-3.")
    *sections, key = map(_key, dotted.split(".", MAX_DEPTH))
    for section in sections:
        if not isinstance(tree.get(section), dict):
            tree[section] = {}
        tree = tree[section]
    value = text if key == "path" and text else _parse(text, f"'{override}'")
    tree.update(normalised({key: value}, f"'{override}'"))


def _anchor_paths(tree: dict[str, Any] | list[Any], base: Path) -> None:
    for key, value in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        if key in USERS_KEYS:
            continue
        if isinstance(value, dict) or (key == "models" and isinstance(value, list)):
            _anchor_paths(value, base)
        elif isinstance(tree, dict) and isinstance(value, str | os.PathLike):
            text = os.fspath(value).strip()
            if "\0" in text:
                raise InputError(f"'{key}' has a zero byte. Write it in single quotes.")
            if key == "path" or (key == "pretrained" and text.endswith(".safetensors")):
                tree[str(key)] = os.path.abspath(base / os.path.expanduser(text))
            elif key == "backbone" and (found := re.fullmatch(r"(timm:|hf:)([.~].*)", text)):
                tree["backbone"] = found[1] + os.path.abspath(base / os.path.expanduser(found[2]))


def _valid_keys(section: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + (field.alias or name))
        kind = PrivacyConfig if name == "privacy" else field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            keys += _valid_keys(kind, f"{prefix}{name}.")
    return keys


def _unknown(key: str) -> str:
    valid = _valid_keys(Config)
    section, _, name = key.rpartition(".")
    if section == "models":
        return f"unknown key '{key}'. {suggest(name, ModelShare.model_fields)}"
    if elsewhere := [other for other in valid if other.rpartition(".")[2] == name]:
        return f"unknown key '{key}'. Did you mean '{elsewhere[0]}'?"
    siblings = [other.rpartition(".")[2] for other in valid if other.rpartition(".")[0] == section]
    return f"unknown key '{key}'. {suggest(name, siblings)}"


def _explain(error: ValidationError) -> str:
    # A misspelt key also makes the right one go missing: name the cause, not the effect.
    first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    key = ".".join(part for part in first["loc"] if isinstance(part, str))
    if first["type"] == "extra_forbidden":
        return _unknown(key)
    if first["type"] == "missing" and key != "data":
        return f"'{key}' is required{'; or for a table, data.label' * (key == 'data.source')}."
    if first["type"] == "missing":
        return f"'{key}' is required. The smallest config is 'data: digits'."
    if first["type"] == "model_type":
        return f"'{key}' is a section: put its keys below it, indented, each as 'key: value'."
    reason = first["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if isinstance(first["input"], dict):
        return f"{key}: {reason}." if key else f"{reason}."
    value = first["input"]
    shown = reprlib.repr(value) if isinstance(value, list | tuple) else str(value)
    return f"{key} is '{shown[:80]}': {reason}."
