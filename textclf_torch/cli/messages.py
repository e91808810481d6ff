"""What the commands tell the user on standard error, with settings spelled as overrides.

The library writes a setting in backticks, as Python takes it: `min_df=2`, `model="auto"`, `C`.
A command shows features.min_df=2, model=auto and penalty.C.
"""

import ast
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from textclf_torch.runs.messages import collecting_warnings, respell_settings
from textclf_torch.settings.run_config import keys

_ARGUMENT = re.compile(r"`(\w+)(=([^`]*))?`")
_PLAIN = re.compile(r"[][\w.,/+-]*")
_TARGET = re.compile(r"\{'_target_': '(.*?)'")


def say(message: str) -> None:
    from tqdm import tqdm

    # Through tqdm, so that a line does not land in the middle of a progress bar.
    tqdm.write(message, file=sys.stderr)


@contextmanager
def command_messages(command: str) -> Iterator[None]:
    """Show each warning once as a plain line, and respell what runs record."""
    respell = partial(as_overrides, command=command)
    token = respell_settings.set(respell)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(
                f"Warning: {respell(str(message))}"
            )
            with collecting_warnings():
                yield
    finally:
        respell_settings.reset(token)


def as_overrides(message: str, command: str) -> str:
    """Return the message with each argument under the key that a command, or "sweep", has."""
    if "`" not in message:
        return message
    folder = {"folder": f"hydra.{'sweep' if command == 'sweep' else 'run'}.dir"}
    known = keys("train") | keys("train" if command == "sweep" else command) | folder

    def respell(found: re.Match[str]) -> str:
        name, assigned, value = found.groups()
        if name not in known:
            return found[0]
        key = known[name].removesuffix(".name")
        if assigned and (target := _TARGET.match(value)):
            return f"{key}=custom {key}._target_={target[1]}"
        return f"{key}={_typed(value)}" if assigned else key

    return _ARGUMENT.sub(respell, message)


def _typed(python: str) -> str:
    try:
        value = ast.literal_eval(python)
    except (ValueError, SyntaxError):  # A placeholder, such as NAME.
        return python
    text = as_override_value(value)
    if text == "'":
        return f'"{text}"'
    # A shell leaves a list's brackets alone, but not braces, spaces or parentheses.
    return text if isinstance(value, list | tuple) and _PLAIN.fullmatch(text) else shlex.quote(text)


def as_override_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_override_value, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{as_override_value(item)}' for key, item in value.items())}}}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)
