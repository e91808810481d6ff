"""Check the values of settings against their type annotations, and raise readable errors.

msgspec does the checking. The `description` of each type below completes "it must be ...".
"""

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
    """Return a dataclass's values by field name, each converted to the field's annotated type.

    Raises InputError if a value does not fit its type.
    """
    return {
        field.name: checked(field.name, getattr(record, field.name), field.type)
        for field in fields(record)
    }


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Convert the value of the setting `name` to the type `annotation`, or raise InputError."""
    value = _to_builtin(value)
    is_bool = annotation in _BOOLS and value in (0, 1)
    try:
        return convert(bool(value) if is_bool else value, annotation)
    except ValidationError:
        refuse(name, value, _expected(annotation))


def refuse(name: str, value: Any, expected: str) -> NoReturn:
    """Raise InputError for a setting's invalid value. `expected` is a phrase like "0 or more"."""
    raise InputError(f"{format_setting(name, value)} is not valid: it must be {expected}.")


def refuse_non_default(
    record: Any, names: Iterable[str], reason: str, fix: str = "Remove it."
) -> None:
    """Raise InputError if the user changed any of these settings, which this run would ignore.

    `record` is a dataclass of settings. `reason` completes "... has no effect", as in "without a
    penalty".
    """
    for name in names:
        if (value := getattr(record, name)) != getattr(type(record), name):
            raise InputError(f"{format_setting(name, value)} has no effect {reason}. {fix}")


def format_setting(name: str, value: Any) -> str:
    """Format a setting for a message as a Python argument in backticks, such as `penalty="l1"`.

    The commands later rewrite that form as a Hydra command-line override.
    """
    shown = f'"{value}"' if isinstance(value, str) and value.isidentifier() else f"{value!r:.200}"
    return f"`{name}={shown}`"


def _to_builtin(value: Any) -> Any:
    """Convert arrays, NumPy numbers and a `torch.device` to built-in types that msgspec takes."""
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
    """Describe the values that a type annotation allows, as in "one of l1, l2"."""
    parts = get_args(annotation)
    if get_origin(annotation) is Annotated:
        return str(parts[-1].description)
    if get_origin(annotation) is dict:
        return "a mapping from names to values"
    if get_origin(annotation) is Literal:
        choices = (choice if choice.isidentifier() else repr(choice) for choice in parts)
        return f"one of {', '.join(choices)}"
    return _expected(parts[0]) if parts else _DESCRIPTIONS[annotation]
