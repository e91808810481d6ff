"""`--help`: a command's examples, then its settings as the comments in conf/ explain them."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from textclf_torch.runs import FOR_TRAINING, IDLE_IN_AUDIT, IDLE_IN_PREDICT

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed from a wheel; beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_COLUMN = 34


class Setting(NamedTuple):
    key: str
    default: str
    meaning: str


def help_text(command: str, usage: str) -> str:
    idle = [f"data.{name}" for name in IDLE_IN_PREDICT if command == "predict"]
    listed = [one for one in settings_of(command) if one.key not in idle]
    if command == "audit":
        listed = [one for one in listed if not one.key.startswith(IDLE_IN_AUDIT)]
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
    hidden = [f"data.{name}" for name in FOR_TRAINING if command not in ("train", "audit")]
    return [one for one in _read(CONF / f"{command}.yaml", "") if one.key not in hidden]


def options_of(group: str) -> list[str]:
    return sorted(option.stem for option in CONF.glob("*/*.yaml") if option.parent.name == group)


def _read(file: Path, prefix: str) -> Iterator[Setting]:
    text = file.read_text(encoding="utf-8")
    lines = text.splitlines()

    def walk(mapping: yaml.MappingNode, prefix: str) -> Iterator[Setting]:
        for key, node in mapping.value:
            if key.value == "defaults":
                yield from (one for entry in node.value for one in _included(entry, file))
            elif isinstance(node, yaml.MappingNode):
                yield from walk(node, f"{prefix}{key.value}.")
            elif key.value != "name":
                line, end = lines[node.end_mark.line], node.end_mark.column
                default = line[node.start_mark.column : end].replace(", ", ",")
                yield Setting(prefix + key.value, default, line[end:].strip().removeprefix("# "))

    return walk(yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), prefix)


def _included(entry: yaml.Node, file: Path) -> Iterator[Setting]:
    """Yield the settings of one entry of a defaults list: `group: option` or `file@package`."""
    if isinstance(entry, yaml.MappingNode):
        group, default = (node.value for node in entry.value[0])
        if others := [option for option in options_of(group) if option != default]:
            yield Setting(group, default, f"or {', '.join(others)}")
        if default != "null":
            yield from _read(CONF / group / f"{default}.yaml", f"{group}.")
    elif "@" in entry.value:
        name, package = entry.value.split("@")
        yield from _read(
            file.parent / f"{name}.yaml", "" if package == "_global_" else f"{package}."
        )
