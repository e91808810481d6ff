"""Quote the values that people type, so that Hydra's override grammar reads them unchanged.

Unquoted, the grammar refuses `données.csv`, `a(1).csv` and `great!`, and reads `007` as 7.
"""

import os
import re
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from textclf_torch.errors import InputError
from textclf_torch.runs.run_folder import literal
from textclf_torch.settings.instantiate import NAMES
from textclf_torch.settings.run_config import COMMANDS, settings_by_name

# A key means the same kind of value in every command, apart from `model` and the other groups.
_SETTINGS = {
    one.key: one
    for command in COMMANDS
    for one in settings_by_name(command).values()
    if one.key != "model" and not str(one.key).endswith(".name")
}
_PATHS = {key for key, one in _SETTINGS.items() if one.takes_path}
_PATHS |= {"hydra.run.dir", "hydra.sweep.dir"}
_LISTS = {key for key, one in _SETTINGS.items() if one.takes_list}
_MAPPINGS = {key for key, one in _SETTINGS.items() if one.takes_mapping}
TEXTS = {str(key) for key, one in _SETTINGS.items() if one.takes_text}
_VERBATIM = {key for key, one in _SETTINGS.items() if one.verbatim}

_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)


def for_hydra(argument: str, *, sweeping: bool = False) -> str:
    """Return an override whose value reaches the config just as it was typed."""
    name, equals, value = argument.partition("=")
    key = name.lstrip("+~")
    if not equals and not name.startswith("~"):
        raise InputError(
            f'"{argument}" is not of the form key=value. If it is part of a value with spaces, '
            "put the whole key=value in quotes. --help lists the keys, and has examples."
        )
    if key.rpartition(".")[0] in _MAPPINGS:
        name = f"++{key}"
    if path := key in _PATHS:
        require_path(key, value if equals else key)
    if key == "runs" and not value.startswith("[") and len(split(value)) > 1 and not _exists(value):
        value = f"[{value}]"
    textual = path or key in _LISTS | _MAPPINGS | TEXTS
    whole = key in _VERBATIM - _MAPPINGS or key.rpartition(".")[0] in _VERBATIM
    if not equals or not (textual or whole):
        return name + equals + value
    whole = whole or not sweeping or (path and _exists(value))
    choices = [value] if whole or key.startswith("hydra.") else split(value)
    return f"{name}={','.join(_value(key, choice, path) for choice in choices)}"


def with_new_key(argument: str, arguments: list[str]) -> str:
    """Let a custom optimizer or loss take any key, with no need for Hydra's plus sign."""
    group, dot, _ = argument.partition("=")[0].partition(".")
    custom = any(re.fullmatch(rf"{re.escape(group)}=(.*,)?custom(,.*)?", one) for one in arguments)
    return f"++{argument}" if dot and custom and group in NAMES else argument


def require_path(key: str, value: str) -> str:
    """Refuse an empty path, such as an unset shell variable leaves: it would mean this folder."""
    if not unquoted(value):
        raise InputError(f"{key}= is empty. Give a path, or leave the setting out.")
    return unquoted(value)


def as_typed(override: str) -> str:
    """Return an override without the quotes and plus signs that this module would add again."""
    override = re.sub(rf"^\+\+(?=({'|'.join(NAMES)})\.)", "", override)
    name, equals, value = override.partition("=")
    plain = name + equals + _QUOTED.sub(lambda found: unquoted(found[0]), value)
    return plain if for_hydra(plain) == override else override


def as_mapping(key: str, value: str) -> dict[str, Any]:
    """Read `{name:value,...}`. Hydra's own grammar has no way to quote a name."""
    pairs: dict[str, Any] = {}
    for item in split(value[1:-1]):
        # In class weights the name may contain colons. In other mappings the value may.
        name, colon, rest = item.rpartition(":") if "weight" in key else item.partition(":")
        if not colon or not value.endswith("}"):
            raise InputError(f"{key}={value} is not of the form {{name:value,name:value}}.")
        rest = rest.strip()
        several = key == "data.where" and rest[:1] + rest[-1:] == "[]"
        cells = list(map(unquoted, split(rest[1:-1]))) if several else unquoted(rest)
        pairs[unquoted(name.strip())] = cells
    return pairs


def split(value: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    items, depth = [""], 0
    for piece in re.findall(rf"(?:^|(?<=[,:\[{{ ]))(?:{_QUOTED.pattern})|.", value, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += piece
    return [item.strip() for item in items]


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _value(key: str, value: str, path: bool) -> str:
    if value == "null" and key != "text":
        return value
    if key in _LISTS and value[:1] + value[-1:] == "[]" and not (path and _exists(value)):
        return f"[{','.join(_text(item, path) for item in split(value[1:-1]) if item)}]"
    return _text(value, path)


def _text(value: str, path: bool) -> str:
    text = unquoted(value)
    # A path may be built from others, as in hydra.run.dir=outputs/${model.name}.
    return quoted(text if path and not _exists(text) else literal(text))


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def unquoted(value: str) -> str:
    """Take off the quotes of someone who knows Hydra's grammar."""
    if not _QUOTED.fullmatch(value):
        return value
    return value[1:-1].replace(f"\\{value[0]}", value[0])
