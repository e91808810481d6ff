"""How a setting is declared, and how a record of settings is checked.

A setting is a dataclass field that `setting` makes, with its help as a docstring below it:

    alpha: Positive = setting("model.alpha", 1.0, ignored=[WITHOUT_SMOOTHING])
    '''The add-alpha smoothing of Naive Bayes.'''

The config, `--help`, the estimators' docstrings and docs/configuration.md are all built from that.
Help names another setting in backticks, as Python takes it, and the commands show its key.
"""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, fields
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from msgspec import Meta

from textclf_torch._core.validation import checked_fields, format_setting, refuse_non_default
from textclf_torch.errors import InputError

_IS_PATH = Meta(description="a path")
PathName = Annotated[str, _IS_PATH]
Paths = Annotated[PathName | list[str] | None, Meta(description="a path, or a list of paths")]
# A name that another module looks up in a table of its own, and refuses if it is not there.
Keyword = Annotated[str, Meta(pattern=r"^\w+$", description="a name")]
_Class = TypeVar("_Class", bound=type)
_Value = TypeVar("_Value")


class Condition(NamedTuple):
    """A case in which a setting would have no effect, so that changing it is refused.

    `reason` completes "... has no effect". In it, {name} stands for that setting and its value.
    """

    holds: Callable[[Any], bool]
    reason: str


class Setting(NamedTuple):
    """A setting's declaration.

    `key` is its place in the config, or None if only Python takes it. Its section is the part
    before the dot, and a key that ends in ".name" is chosen through Hydra's group of that section.
    It is refused if it is changed while the setting that it `needs` is off, while one that it
    `conflicts` with is set, or while a condition in `ignored` holds. The commands in `unused_by`
    leave it out of their help. A `verbatim` value is never split at commas for a sweep.
    `in_config` is the commands' default, where that differs from Python's.
    """

    key: str | None
    default: Any
    needs: str | None = None
    conflicts: Sequence[str] = ()
    ignored: Sequence[Condition] = ()
    unused_by: Sequence[str] = ()
    verbatim: bool = False
    in_config: Any = ...
    # `settings_of` fills these in from the field.
    name: str = ""
    type: Any = None
    record: Any = None

    @property
    def help(self) -> str:
        owner = next(
            one for one in self.record.__mro__ if self.name in inspect.get_annotations(one)
        )
        return _field_docstrings(owner.__module__)[owner.__name__, self.name]

    @property
    def choices(self) -> list[str]:
        """The words that it takes, if its type lists any."""
        literals = (part for part in _parts(self.type) if get_origin(part) is Literal)
        return [choice for part in literals for choice in get_args(part)]

    @property
    def takes_path(self) -> bool:
        return any(part is _IS_PATH for part in _parts(self.type))

    @property
    def takes_list(self) -> bool:
        return any(get_origin(part) in (list, Sequence) for part in _parts(self.type))

    @property
    def takes_mapping(self) -> bool:
        return any(get_origin(part) in (dict, Mapping) for part in _parts(self.type))

    @property
    def takes_text(self) -> bool:
        """Whether it takes free text, in which 007 is not a number and true is not a bool."""
        parts = list(_parts(self.type))
        return (str in parts or Any in parts) and not any(getattr(p, "pattern", 0) for p in parts)


def setting(key: str | None, default: Any, **rules: Any) -> Any:
    """Declare a field as a setting. `Setting` explains the arguments."""
    return field(default=default, metadata={Setting: Setting(key, default, **rules)})


def settings_of(record: Any) -> list[Setting]:
    """Return the declarations of a record of settings, given its class or an instance."""
    return _settings_of_class(record if isinstance(record, type) else record.__class__)


@cache
def _settings_of_class(record: Any) -> list[Setting]:
    return [
        one.metadata[Setting]._replace(name=one.name, type=one.type, record=record)
        for one in fields(record)
    ]


def pick(record: type[_Value], values: Mapping[str, Any]) -> _Value:
    """Build a record from those of the values that it has fields for."""
    names = (declared.name for declared in settings_of(record))
    return record(**{name: values[name] for name in names if name in values})


class CheckedSettings:
    """The base of a frozen record of settings that checks itself when it is made."""

    def __post_init__(self) -> None:
        checked_fields(self)
        refuse_conflicts(self)


def required(value: _Value | None, name: str, example: str) -> _Value:
    """Return the value of a setting that has no default, or raise InputError if it is None."""
    if value is None:
        raise InputError(f"`{name}` is missing. Add `{name}={example}`.")
    return value


def refuse_conflicts(record: Any) -> None:
    """Raise InputError for the first changed setting that breaks a rule of its declaration."""
    for one in settings_of(record):
        has_rules = one.needs or one.ignored or one.conflicts
        if not has_rules or getattr(record, one.name) == one.default:
            continue
        if one.needs and getattr(record, one.needs) in (None, False):
            needed = one.needs + "=True" * (getattr(record, one.needs) is False)
            refuse_non_default(record, [one.name], f"without `{needed}`", "Set both, or remove it.")
        for condition in one.ignored:
            if condition.holds(record):
                reason = re.sub(r"{(\w+)}", lambda name: shown(record, name[1]), condition.reason)
                raise InputError(f"{shown(record, one.name)} has no effect {reason}. Remove it.")
        for other in one.conflicts:
            if getattr(record, other) is not None:
                both = f"{shown(record, other)} and {shown(record, one.name)}"
                raise InputError(f"{both} set the same thing. Keep one.")


def shown(record: Any, name: str) -> str:
    """Write a setting and its value for a message. A user's own optimizer or loss is "custom"."""
    value = getattr(record, name)
    custom = callable(value) or (isinstance(value, Mapping) and "_target_" in value)
    return format_setting(name, "custom" if custom else value)


def documented(record: _Class) -> _Class:
    """Put the help of a class's settings in its docstring, in place of `{parameters}`."""
    text = "\n".join(_parameter_lines(settings_of(record)))
    record.__doc__ = inspect.cleandoc(record.__doc__ or "").replace("{parameters}", text)
    return record


def _parameter_lines(settings: Iterable[Setting]) -> Iterator[str]:
    for one in settings:
        outer = list(_parts(one.type, outermost=True))
        kinds = [f"{{{', '.join(map(repr, one.choices))}}}"] * bool(one.choices)
        kinds += [kind.__name__ for kind in (bool, int, float, str) if kind in outer]
        kinds += ["list"] * one.takes_list + ["dict"] * one.takes_mapping
        kinds += ["tuple"] * any(get_origin(part) is tuple for part in outer)
        yield f"{one.name} : {' or '.join(kinds) or 'object'}, default={one.default!r}"
        yield from textwrap.wrap(one.help, 88, initial_indent=" " * 4, subsequent_indent=" " * 4)


def _parts(annotation: Any, outermost: bool = False) -> Iterator[Any]:
    """Yield a type and the types inside it. With `outermost`, leave out a container's items."""
    yield annotation
    origin = get_origin(annotation)
    is_container = origin in (list, tuple, dict, Sequence, Mapping)
    if origin is not Literal and not (outermost and is_container):
        for part in get_args(annotation):
            yield from _parts(part, outermost)


@cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """Return the docstring below each field of a module's classes. Python itself discards them."""
    return {
        (node.name, ast.unparse(first.target)): " ".join(str(second.value.value).split())
        for node in ast.parse(inspect.getsource(sys.modules[module])).body
        if isinstance(node, ast.ClassDef)
        for first, second in pairwise(node.body)
        if isinstance(first, ast.AnnAssign)
        and isinstance(second, ast.Expr)
        and isinstance(second.value, ast.Constant)
    }
