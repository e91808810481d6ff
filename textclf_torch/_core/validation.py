"""Check a dataclass's values against its annotations, which msgspec reads."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NoReturn, get_args, get_origin

from msgspec import Meta, ValidationError, convert

from textclf_torch.errors import InputError

_FINITE = sys.float_info.max
Positive = Annotated[float, Meta(gt=0, le=_FINITE, description="a number above 0")]
NonNegative = Annotated[float, Meta(ge=0, le=_FINITE, description="0 or more")]
Fraction = Annotated[float, Meta(ge=0, le=1, description="from 0 to 1")]
Share = Annotated[float, Meta(ge=0, lt=1, description="a fraction below 1, such as 0.2")]
Count = Annotated[int, Meta(ge=1, lt=2**31, description="a whole number, 1 or more")]
Size = Annotated[int, Meta(ge=0, description="a whole number, 0 or more")]
Seed = Annotated[int, Meta(ge=0, lt=2**32, description="a whole number from 0 to 2^32 - 1")]
Device = Annotated[
    str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N")
]
_BOOLS = bool, bool | None
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def checked_fields(record: Any) -> dict[str, Any]:
    """Return a dataclass's values as plain Python ones. Raises InputError for a wrong one."""
    return {
        one.name: checked(one.name, getattr(record, one.name), one.type) for one in fields(record)
    }


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Return a value converted to its annotated type, or raise InputError."""
    value = _to_builtin(value)
    is_bool = annotation in _BOOLS and value in (0, 1)
    try:
        return convert(bool(value) if is_bool else value, annotation)
    except ValidationError:
        refuse(name, value, _expected(annotation))


def refuse(name: str, value: Any, expected: str) -> NoReturn:
    raise InputError(f"{format_setting(name, value)} is not valid: it must be {expected}.")


def refuse_non_default(
    record: Any, names: Iterable[str], reason: str, fix: str = "Remove it."
) -> None:
    """Refuse any of the named settings that is not at its default, since it would be ignored."""
    for name in names:
        if (value := getattr(record, name)) != getattr(type(record), name):
            raise InputError(f"{format_setting(name, value)} has no effect {reason}. {fix}")


def format_setting(name: str, value: Any) -> str:
    """Format a setting for a message, as Python takes it. The CLI rewrites it as an override."""
    shown = f'"{value}"' if isinstance(value, str) and value.isidentifier() else f"{value!r:.200}"
    return f"`{name}={shown}`"


def _to_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_to_builtin(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_builtin, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Real) and not isinstance(value, Integral):
        return float(value)
    return str(value) if type(value).__name__ == "device" else value


def _expected(annotation: Any) -> str:
    parts = get_args(annotation)
    if get_origin(annotation) is Annotated:
        return str(parts[-1].description)
    if get_origin(annotation) is dict:
        return "a mapping from names to values"
    if get_origin(annotation) is Literal:
        return f"one of {', '.join(one if one.isidentifier() else repr(one) for one in parts)}"
    return _expected(parts[0]) if parts else _DESCRIPTIONS[annotation]
