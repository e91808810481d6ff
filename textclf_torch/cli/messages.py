"""Print messages to standard error, with settings rewritten in the command line's syntax.

The library's messages name a setting in backticks, as Python takes it: `min_df=2`, `model="auto"`,
`C`. A command shows these as features.min_df=2, model=auto and penalty.C.
"""

import ast
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from textclf_torch._core.compiling import announcing_compilation
from textclf_torch._core.formatting import shell_join
from textclf_torch.runs.messages import collecting_warnings, spelling_settings_with
from textclf_torch.settings.run_config import keys

COMPILING = "Compiling for this machine. This can take half a minute, and later runs skip it."
_ARGUMENT = re.compile(r"`(\w+)(=([^`]*))?`")
_PLAIN = re.compile(r"[][\w.,/+-]*")
_TARGET = re.compile(r"\{'_target_': '(.*?)'")


def say(message: str) -> None:
    """Print a line to standard error, without breaking into a progress bar."""
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)


@contextmanager
def command_messages(command: str) -> Iterator[None]:
    """Within the block, print each warning once as a plain line, using command-line keys.

    For example, `min_df` is shown as features.min_df. The messages that a run saves in its metrics
    and its report are rewritten in the same way.
    """
    respell = partial(as_overrides, command=command)

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        say(f"Warning: {respell(str(message))}")

    with spelling_settings_with(respell), warnings.catch_warnings():
        warnings.showwarning = show
        with collecting_warnings(), announcing_compilation(partial(say, COMPILING)):
            yield


def as_overrides(message: str, command: str) -> str:
    """Rewrite each setting in a message for the command line: `min_df=2` gives features.min_df=2.

    A setting's key depends on `command`, which is the name of a command, or "sweep".
    """
    if "`" not in message:
        return message
    key_of = keys("update") | keys("train" if command == "sweep" else command)
    key_of["folder"] = "hydra.sweep.dir" if command == "sweep" else "hydra.run.dir"

    def respell(match: re.Match[str]) -> str:
        name, assigned, value = match.groups()
        if name not in key_of:
            return match[0]
        key = shown_key(key_of[name], command)
        if name == "encoder" and assigned and re.fullmatch('"[a-z]+"', value):
            key = name  # One of our own encoders is chosen as in encoder=small.
        if assigned and (target := _TARGET.match(value)):
            return f"{key}=custom {key}._target_={target[1]}"
        if assigned and not value and message.startswith(".", match.end()):
            return key  # With the sentence's period, "key=." would read as a value.
        return f"{key}={_for_shell(value)}" if assigned else key

    return _ARGUMENT.sub(respell, message)


def shown_key(key: str, command: str) -> str:
    """Return a config key as users type it. A group's choice is model=svm, not model.name=svm.

    In update, model= is the run's folder, as in the other commands that take a saved model.
    """
    if command == "update" and key in ("run", "model.name"):
        return "model" if key == "run" else key
    return key.removesuffix(".name")


def _for_shell(python: str) -> str:
    """Convert a value from Python's syntax to an override's, quoted if a shell would need that."""
    try:
        value = ast.literal_eval(python)
    except (ValueError, SyntaxError):  # This is a placeholder, such as NAME.
        return python
    text = as_override_value(value)
    if text == "'":
        return f'"{text}"'
    # A shell leaves a list's brackets alone, but not braces, spaces or parentheses.
    return text if isinstance(value, list | tuple) and _PLAIN.fullmatch(text) else shell_join(text)


def as_override_value(value: Any) -> str:
    """Format a Python value as it is typed on the command line, as in [1,2], true or null."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_override_value, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{as_override_value(item)}' for key, item in value.items())}}}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)
