"""How a setting is declared, and how a dataclass of settings (a "record") is checked.

A setting is a dataclass field that `setting` makes, with its help as a docstring below it:

    alpha: Positive = setting("model.alpha", 1.0, ignored=[WITHOUT_SMOOTHING])
    '''The add-alpha smoothing of Naive Bayes.'''

The config, `--help`, the estimators' docstrings and docs/reference/configuration.md are all built
from that. To mention another setting in help, write its Python name in backticks, such as `min_df`.
The commands replace that with its key, features.min_df.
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
# A name whose valid values are the keys of a table in another module, as `format`'s are those of
# `READERS`. That module checks the value.
Keyword = Annotated[str, Meta(pattern=r"^\w+$", description="a name")]
# A DataFrame that is given in place of a path is known to the settings by a name with this ending,
# such as "<train table in memory>". See `TableInMemory` in data/readers/arrow.py.
IN_MEMORY = " table in memory>"
_Class = TypeVar("_Class", bound=type)
_Value = TypeVar("_Value")


class Condition(NamedTuple):
    """A case in which a setting would have no effect, so that changing it is an error.

    `holds` takes the dataclass of settings, and returns True in that case. `reason` completes the
    sentence "`C=2` has no effect ...". In `reason`, a placeholder such as {model} is replaced by
    that setting and its value.
    """

    holds: Callable[[Any], bool]
    reason: str


class Setting(NamedTuple):
    """All that is declared about one setting.

    Changing the setting from its default is an error if the setting that it `needs` is unset, if
    one of its `conflicts` is set, or if one of its `ignored` conditions holds.
    """

    # The dotted key in Hydra's config, such as "features.min_df", or None if only Python takes the
    # setting. A key such as "model.name" is set by choosing from Hydra's group, as in model=svm.
    key: str | None
    default: Any
    # The name of another setting, without which this one has no effect.
    needs: str | None = None
    # The names of other settings that control the same thing, and so cannot be set with this one.
    conflicts: Sequence[str] = ()
    # Further cases in which this setting has no effect.
    ignored: Sequence[Condition] = ()
    # The commands that leave this setting out of their help.
    unused_by: Sequence[str] = ()
    # Whether a comma in a value is plain text. Otherwise it separates the values of a sweep.
    verbatim: bool = False
    # The default for the commands, if it differs from the default for the estimators.
    in_config: Any = ...
    # `settings_of` fills in the field's name and type, and the class that has the field.
    name: str = ""
    type: Any = None
    record: Any = None

    @property
    def help(self) -> str:
        classes = self.record.__mro__
        owner = next(base for base in classes if self.name in inspect.get_annotations(base))
        return _field_docstrings(owner.__module__)[owner.__name__, self.name]

    @property
    def choices(self) -> list[str]:
        """The string values that the setting allows, if its type has a `Literal`."""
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
        """Whether the value is free text, so the command line must not parse 007 as a number."""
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
        declared.metadata[Setting]._replace(name=declared.name, type=declared.type, record=record)
        for declared in fields(record)
    ]


def pick(record: type[_Value], values: Mapping[str, Any]) -> _Value:
    """Build a dataclass of settings from `values`, ignoring the keys that are not its fields."""
    names = (declared.name for declared in settings_of(record))
    return record(**{name: values[name] for name in names if name in values})


class CheckedSettings:
    """A base class for dataclasses of settings, which checks their types and rules on creation."""

    def __post_init__(self) -> None:
        checked_fields(self)
        refuse_conflicts(self)


def is_in_memory(path: object) -> bool:
    """Tell whether a path setting's value names a table in memory, and not a file."""
    return isinstance(path, str) and path.startswith("<") and path.endswith(IN_MEMORY)


def required(value: _Value | None, name: str, example: str) -> _Value:
    """Return the value of a setting that has no default, or raise InputError if it is None."""
    if value is None:
        raise InputError(f"`{name}` is missing. Add `{name}={example}`.")
    return value


def refuse_conflicts(record: Any) -> None:
    """Raise InputError if a changed setting would have no effect, or conflicts with another."""
    for declared in settings_of(record):
        has_rules = declared.needs or declared.ignored or declared.conflicts
        if not has_rules or getattr(record, declared.name) == declared.default:
            continue
        if declared.needs and getattr(record, declared.needs) in (None, False):
            is_switch = getattr(record, declared.needs) is False
            needed = f"{declared.needs}=True" if is_switch else declared.needs
            refuse_non_default(
                record, [declared.name], f"without `{needed}`", "Set both, or remove it."
            )
        for condition in declared.ignored:
            if condition.holds(record):
                reason = re.sub(r"{(\w+)}", lambda name: shown(record, name[1]), condition.reason)
                raise InputError(
                    f"{shown(record, declared.name)} has no effect {reason}. Remove it."
                )
        for other in declared.conflicts:
            if getattr(record, other) is not None:
                both = f"{shown(record, other)} and {shown(record, declared.name)}"
                raise InputError(f"{both} set the same thing. Keep one.")


def shown(record: Any, name: str) -> str:
    """Format one of a record's settings for a message, as in `min_df=2`.

    A user's own optimizer or loss object is shown as "custom".
    """
    value = getattr(record, name)
    custom = callable(value) or (isinstance(value, Mapping) and "_target_" in value)
    return format_setting(name, "custom" if custom else value)


def documented(record: _Class) -> _Class:
    """Replace "{parameters}" in a settings class's docstring with the help of its settings."""
    text = "\n".join(_parameter_lines(settings_of(record)))
    record.__doc__ = inspect.cleandoc(record.__doc__ or "").replace("{parameters}", text)
    return record


def _parameter_lines(settings: Iterable[Setting]) -> Iterator[str]:
    """Yield the lines of a NumPy-style Parameters section for these settings."""
    for declared in settings:
        outer = list(_parts(declared.type, outermost=True))
        kinds = []
        if declared.choices:
            kinds.append("{" + ", ".join(map(repr, declared.choices)) + "}")
        kinds += [kind.__name__ for kind in (bool, int, float, str) if kind in outer]
        if declared.takes_list:
            kinds.append("list")
        if declared.takes_mapping:
            kinds.append("dict")
        if any(get_origin(part) is tuple for part in outer):
            kinds.append("tuple")
        yield f"{declared.name} : {' or '.join(kinds) or 'object'}, default={declared.default!r}"
        yield from textwrap.wrap(
            declared.help, 88, initial_indent=" " * 4, subsequent_indent=" " * 4
        )


def _parts(annotation: Any, outermost: bool = False) -> Iterator[Any]:
    """Yield a type annotation and all those nested in it, such as the members of a union.

    With `outermost`, the item types of lists, tuples and dicts are left out.
    """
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
