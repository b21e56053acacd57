"""The kinds of value that config keys take, read as people type them."""

import re
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", value):
        raise ValueError("that comma could mean thousands or decimals; write it without one")
    return value.replace(",", ".") if re.fullmatch(r"\d+,\d+", value) else value


def _whole(value: Any) -> Any:
    if isinstance(value, str):
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", value):
            raise ValueError("write whole numbers without separators")
        if re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
            return float(value)
    return _number(value)


def _word(value: Any) -> Any:
    plain = isinstance(value, str) and ":" not in value  # module:name is code
    return value.strip().lower().replace("_", "-") if plain else value


def _several(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def expecting(description: str) -> WrapValidator:
    """Give a key that takes several kinds of value one message, not one for each kind."""

    def check(value: Any, handler: Any) -> Any:
        try:
            return handler(_word(value))
        except ValidationError:
            raise ValueError(f"expected {description}") from None

    return WrapValidator(check)


def one_of(choices: Collection[str]) -> AfterValidator:
    """Return a check that a word is among `choices`, for a key whose choices are in a table."""

    def check(word: str) -> str:
        if word not in choices:
            *others, last = (f"'{choice}'" for choice in choices)
            raise ValueError(f"expected {', '.join(others)} or {last}")
        return word

    return AfterValidator(check)


Keyword = BeforeValidator(_word)
Several = BeforeValidator(_several)
CodeName = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_whole)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True
    )

    def _only_with(self, chooser: str, owners: dict[str, tuple[str, ...]]) -> None:
        """Refuse a key that would have no effect. `owners` lists the choices that read each."""
        chosen = getattr(self, chooser)
        for key, choices in owners.items():
            default = type(self).model_fields[key].get_default(call_default_factory=True)
            if chosen not in choices and getattr(self, key) != default:
                raise ValueError(
                    f"'{key}' has no effect with {chooser} '{chosen}'; "
                    f"remove it, or use {chooser} {' or '.join(choices)}"
                )
