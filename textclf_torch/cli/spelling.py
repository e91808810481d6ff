"""Respell the Python arguments in a message as overrides.

The library writes a setting in backticks, as Python takes it: `min_df=2`, `model="auto"`, `C`.
A command shows features.min_df=2, model=auto and penalty.C.
"""

import ast
import re
import shlex
from typing import Any

from textclf_torch.cli.help import settings_of

_ARGUMENT = re.compile(r"`(\w+)(=([^`]*))?`")
_RENAMED = {"n_folds": "cv.folds"}


def as_overrides(message: str, command: str = "train") -> str:
    """Return the message with each argument under the key that `command` has for it."""
    if "`" not in message:
        return message
    keys = [setting.key for name in (command, "train") for setting in settings_of(name)]
    own = {setting.key for setting in settings_of(command)}
    by_name = {key.rpartition(".")[2]: key for key in reversed(keys)} | _RENAMED

    def respell(found: re.Match[str]) -> str:
        name, assigned, value = found.groups()
        key = name if name in own else by_name.get(name)
        if key is None:
            return found[0]
        return f"{key}={_typed(value)}" if assigned else key

    return _ARGUMENT.sub(respell, message)


def _typed(python: str) -> str:
    try:
        value = ast.literal_eval(python)
    except (ValueError, SyntaxError):  # A placeholder, such as NAME.
        return python
    return shlex.quote(value) if isinstance(value, str) else _in_hydra(value)


def _in_hydra(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_in_hydra, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_in_hydra(item)}' for key, item in value.items())}}}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)
