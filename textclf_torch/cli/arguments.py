"""Quote the key=value arguments that people type, so that Hydra reads each value unchanged.

Hydra calls such an argument an override, and parses it with a grammar of its own. Without quotes,
that grammar refuses `données.csv`, `a(1).csv` and `great!`, and reads `007` as the number 7.
"""

import os
import re

from hydra.core.override_parser.types import Quote, QuotedString

from textclf_torch.errors import InputError
from textclf_torch.runs.run_folder import literal
from textclf_torch.settings.instantiate import NAMES
from textclf_torch.settings.run_config import COMMANDS, settings_by_name

# A key takes the same kind of value in every command. The exceptions are Hydra's groups, and
# `model`, which is a group in train and a folder in predict.
_SETTINGS = {
    str(setting.key): setting
    for command in COMMANDS
    for setting in settings_by_name(command).values()
    if setting.key != "model" and not str(setting.key).endswith(".name")
}
_PATH_KEYS = {key for key, setting in _SETTINGS.items() if setting.takes_path}
_PATH_KEYS |= {"hydra.run.dir", "hydra.sweep.dir"}
_LIST_KEYS = {key for key, setting in _SETTINGS.items() if setting.takes_list}
_MAPPING_KEYS = {key for key, setting in _SETTINGS.items() if setting.takes_mapping}
TEXT_KEYS = {key for key, setting in _SETTINGS.items() if setting.takes_text}
# In the values of these keys, such as a regular expression, a comma never separates sweep values.
_VERBATIM_KEYS = {key for key, setting in _SETTINGS.items() if setting.verbatim}

_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|tag|int|float|sort|shuffle)\(.*\)")
_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)


def for_hydra(argument: str, *, sweeping: bool = False) -> str:
    """Quote the value of a key=value argument, so that it reaches the config just as it was typed.

    Paths and other strings are quoted, while numbers are left for Hydra to parse. With `sweeping`,
    commas separate the values to try, and each value is quoted separately.
    """
    name, equals, value = argument.partition("=")
    key = name.lstrip("+~")
    if not equals and not name.startswith("~"):
        raise InputError(
            f'"{argument}" is not of the form key=value. If it is part of a value with spaces, '
            "put the whole key=value in quotes. --help lists the keys, and has examples."
        )
    parent_key = key.rpartition(".")[0]
    if parent_key in _MAPPING_KEYS:
        name = f"++{key}"  # Hydra needs the plus signs to add an entry to a mapping.
    if not equals:
        return name
    is_path = key in _PATH_KEYS
    if is_path:
        require_path(key, value)
    if key == "runs" and not value.startswith("[") and _has_commas(value) and not _exists(value):
        value = f"[{value}]"  # The compare command takes runs=a,b to mean runs=[a,b].

    is_verbatim = key in _VERBATIM_KEYS - _MAPPING_KEYS or parent_key in _VERBATIM_KEYS
    if not (is_path or is_verbatim or key in _LIST_KEYS | _MAPPING_KEYS | TEXT_KEYS):
        return f"{name}={value}"
    can_be_swept = sweeping and not is_verbatim and not key.startswith("hydra.")
    if can_be_swept and _SWEEP_FUNCTION.fullmatch(value) and not _exists(value):
        return f"{name}={value}"
    if can_be_swept and not (is_path and _exists(value)):
        choices = _split_at_commas(value)
    else:
        choices = [value]
    return f"{name}={','.join(_quoted_value(key, choice, is_path) for choice in choices)}"


def allow_new_key(argument: str, arguments: list[str]) -> str:
    """Prefix ++ to an override for a custom optimizer or loss, so Hydra accepts an unknown key.

    For example, optimizer.betas=... gets the prefix if `arguments` has optimizer=custom.
    """
    group, dot, _ = argument.partition("=")[0].partition(".")
    chooses_custom = re.compile(rf"{re.escape(group)}=(.*,)?custom(,.*)?").fullmatch
    if dot and group in NAMES and any(map(chooses_custom, arguments)):
        return f"++{argument}"
    return argument


def require_path(key: str, value: str) -> str:
    """Return a path without its quotes, or raise InputError if the path is empty.

    An empty path usually comes from an unset shell variable, and would mean the current folder.
    """
    if not _unquoted(value):
        raise InputError(f"{key}= is empty. Give a path, or leave the setting out.")
    return _unquoted(value)


def as_typed(override: str) -> str:
    """Undo `for_hydra` and `allow_new_key`, to show an override as the user typed it."""
    override = re.sub(rf"^\+\+(?=({'|'.join(NAMES)})\.)", "", override)
    name, equals, value = override.partition("=")
    plain = name + equals + _QUOTED.sub(lambda match: _unquoted(match[0]), value)
    return plain if for_hydra(plain) == override else override


def as_mapping(key: str, value: str) -> dict[str, str | list[str]]:
    """Parse a value of the form `{name:value,...}`.

    We parse mappings ourselves because Hydra's grammar allows no quoted keys, and a key such as
    `café crème` would need quotes.
    """
    pairs: dict[str, str | list[str]] = {}
    for item in _split_at_commas(value[1:-1]):
        # In class weights the name may contain colons. In other mappings the value may.
        name, colon, rest = item.rpartition(":") if "weight" in key else item.partition(":")
        if not colon or not value.endswith("}"):
            raise InputError(f"{key}={value} is not of the form {{name:value,name:value}}.")
        name = _unquoted(name.strip())
        rest = rest.strip()
        if key == "data.where" and _is_bracketed(rest):
            pairs[name] = list(map(_unquoted, _split_at_commas(rest[1:-1])))
        else:
            pairs[name] = _unquoted(rest)
    return pairs


def quoted(text: str) -> str:
    """Put a text in single quotes, escaped for Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def _quoted_value(key: str, value: str, is_path: bool) -> str:
    """Quote one value of a setting. In a list such as [a,b], each item is quoted."""
    if value == "null" and key != "text":
        return value
    if key in _LIST_KEYS and _is_bracketed(value) and not (is_path and _exists(value)):
        items = (_quoted_text(item, is_path) for item in _split_at_commas(value[1:-1]) if item)
        return f"[{','.join(items)}]"
    return _quoted_text(value, is_path)


def _quoted_text(value: str, is_path: bool) -> str:
    text = _unquoted(value)
    # A path that does not exist yet may use interpolation: hydra.run.dir=outputs/${model.name}.
    # In any other value, ${ is just text, and `literal` escapes it.
    return quoted(text if is_path and not _exists(text) else literal(text))


def _unquoted(value: str) -> str:
    """Remove the quotes around a value, if the user has already quoted it for Hydra."""
    if not _QUOTED.fullmatch(value):
        return value
    return value[1:-1].replace(f"\\{value[0]}", value[0])


def _split_at_commas(value: str) -> list[str]:
    """Split a value at the commas that are outside quotes and brackets."""
    items = [""]
    depth = 0
    # A piece is a whole quoted string, or else one character.
    for piece in re.findall(rf"(?:^|(?<=[,:\[{{ ]))(?:{_QUOTED.pattern})|.", value, re.DOTALL):
        if piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}"):
            depth -= 1
        if piece == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += piece
    return [item.strip() for item in items]


def _has_commas(value: str) -> bool:
    return len(_split_at_commas(value)) > 1


def _is_bracketed(value: str) -> bool:
    return value.startswith("[") and value.endswith("]")


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))
