"""`--help`: a command's examples, then its settings as the comments in conf/ explain them."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed from a wheel; beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

# The settings under `data` that evaluate shares a file with, and refuses.
FOR_TRAINING = (
    *("train", "train_labels", "validation", "validation_labels"),
    *("test_size", "validation_size", "split_seed", "scratch"),
)
# Those that predict accepts and has no use for, so that one set of options serves every command.
IDLE_IN_PREDICT = (
    *("label", "label_separator", "multilabel", "label_vectors"),
    *("skip_unlabelled", "exclude_labels", "streaming"),
)

_GROUP = re.compile(r"  - (\w+): (\w+)")
_SHARED = re.compile(r"  - ([\w/]+)@(\w+)")
_SETTING = re.compile(r"( *)(\w+):(?: (.+?))?(?:  # (.+))?")
_COLUMN = 34


class Setting(NamedTuple):
    key: str
    default: str
    meaning: str


def help_text(command: str, usage: str) -> str:
    idle = [f"data.{name}" for name in IDLE_IN_PREDICT if command == "predict"]
    listed = [one for one in settings_of(command) if one.key not in idle]
    prefixes = {key.partition(".")[0] for key, _, _ in listed if "." in key}
    sections: dict[str, list[str]] = {"": []}
    for key, default, meaning in listed:
        head, start = key.partition(".")[0], f"  {key}={default} ".ljust(_COLUMN)
        lines = textwrap.wrap(meaning, 100, initial_indent=start, subsequent_indent=" " * _COLUMN)
        sections.setdefault(head if head in prefixes else "", []).extend(lines or [start.rstrip()])
    return "\n\n".join(
        [
            usage.strip(),
            "Settings, with their defaults. Give any of them as key=value.",
            *("\n".join(lines) for lines in sections.values() if lines),
            "Add --cfg job to see the config that a command line gives, without running it.",
        ]
    )


def settings_of(command: str) -> list[Setting]:
    hidden = [f"data.{name}" for name in FOR_TRAINING if command != "train"]
    return [one for one in _read(CONF / f"{command}.yaml", "") if one.key not in hidden]


def options_of(group: str) -> list[str]:
    return sorted(option.stem for option in CONF.glob("*/*.yaml") if option.parent.name == group)


def _read(file: Path, prefix: str) -> Iterator[Setting]:
    section = ""
    for line in file.read_text(encoding="utf-8").splitlines():
        if found := _GROUP.fullmatch(line):
            group, default = found.groups()
            if others := [option for option in options_of(group) if option != default]:
                yield Setting(group, default, f"or {', '.join(others)}")
            if default != "null":
                yield from _read(CONF / group / f"{default}.yaml", f"{group}.")
        elif found := _SHARED.fullmatch(line):
            package = "" if found[2] == "_global_" else f"{found[2]}."
            yield from _read(file.parent / f"{found[1]}.yaml", package)
        elif found := _SETTING.fullmatch(line):
            indent, name, value, meaning = found.groups()
            if value is None:
                section = f"{name}."
            elif name != "name":
                key = prefix + (section if indent else "") + name
                yield Setting(key, value.replace(", ", ","), meaning or "")
