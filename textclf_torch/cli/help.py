"""Build the text of `--help`: a command's examples, and then each setting with its docstring.

This module imports neither Hydra nor NumPy, so that help appears at once.
"""

import json
import textwrap
from pathlib import Path
from typing import NamedTuple

from textclf_torch.cli.messages import as_override_value, as_overrides, shown_key
from textclf_torch.settings.run_config import defaults, settings_by_name

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel installs conf/ inside the package, and a checkout has it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

# The settings' descriptions start in this column.
_COLUMN = 34


class HelpEntry(NamedTuple):
    """One setting in --help: its key, its default in command-line syntax, and its description."""

    key: str
    default: str
    meaning: str


def help_text(command: str, usage: str) -> str:
    blocks = [usage.strip(), "Settings, with their defaults. Give any of them as key=value."]
    for entries in help_sections(command).values():
        lines = []
        for key, default, meaning in entries:
            first = f"  {key}={default} ".ljust(_COLUMN)
            later = " " * _COLUMN
            meaning = as_overrides(meaning, command)
            lines += textwrap.wrap(
                meaning, 100, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
            )
        blocks.append("\n".join(lines))
    blocks.append("Add --cfg job to print the resulting config without running the command.")
    return "\n\n".join(blocks)


def help_sections(command: str) -> dict[str, list[HelpEntry]]:
    """Return a command's help entries by section, such as "data". Keys with no dot are in ""."""
    sections: dict[str, list[HelpEntry]] = {"": []}
    default_values = defaults(command)
    settings = settings_by_name(command).values()
    for setting in settings:
        if command in setting.unused_by:
            continue
        key = str(setting.key)
        meaning = setting.help
        if any(f'"{choice}"' not in meaning for choice in setting.choices):
            meaning += f" The choices are {json.dumps(setting.choices)[1:-1]}."
        default = as_override_value(default_values[setting.name])
        entry = HelpEntry(shown_key(key, command), default, meaning)
        sections.setdefault(key.rpartition(".")[0], []).append(entry)
    for group in groups_of(command):
        if f"{group}.name" not in {setting.key for setting in settings}:
            presets = f"A preset from conf/{group}: {', '.join(options_of(group))}."
            sections.setdefault(group, []).insert(0, HelpEntry(group, "NAME", presets))
    return {section: entries for section, entries in sections.items() if entries}


def groups_of(command: str) -> list[str]:
    """Return the Hydra config groups that a command takes, which are the folders of conf/.

    "experiment" comes last, because its files override the other groups.
    """
    if command not in ("train", "audit", "update"):
        return ["data"] if command == "evaluate" else []
    groups = {option.parent.name for option in CONF.glob("*/*.yaml")}
    return sorted(groups, key=lambda group: (group == "experiment", group))


def options_of(group: str) -> list[str]:
    """Return the choices of a Hydra config group: the names of the YAML files in conf/GROUP."""
    return sorted(option.stem for option in CONF.glob("*/*.yaml") if option.parent.name == group)
