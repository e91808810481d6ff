"""`--help`: a command's examples, then its settings as their declarations describe them."""

import json
import textwrap
from pathlib import Path
from typing import NamedTuple

from textclf_torch.cli.messages import as_override_value, as_overrides
from textclf_torch.settings.run_config import defaults, settings_by_name

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel installs conf/ inside the package, and a checkout has it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_COLUMN = 34


class HelpEntry(NamedTuple):
    key: str
    default: str
    meaning: str


def help_text(command: str, usage: str) -> str:
    blocks = [usage.strip(), "Settings, with their defaults. Give any of them as key=value."]
    for entries in help_sections(command).values():
        lines = []
        for key, default, meaning in entries:
            first, later = f"  {key}={default} ".ljust(_COLUMN), " " * _COLUMN
            meaning = as_overrides(meaning, command)
            lines += textwrap.wrap(
                meaning, 100, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
            )
        blocks.append("\n".join(lines))
    blocks.append("Add --cfg job to see the config that a command line gives, without running it.")
    return "\n\n".join(blocks)


def help_sections(command: str) -> dict[str, list[HelpEntry]]:
    """Return the settings that a command uses, by section. Those at the top are under ""."""
    sections: dict[str, list[HelpEntry]] = {"": []}
    usual, settings = defaults(command), settings_by_name(command).values()
    for one in settings:
        if command not in one.unused_by:
            key, meaning = str(one.key), one.help
            if any(f'"{choice}"' not in meaning for choice in one.choices):
                meaning += f" The choices are {json.dumps(one.choices)[1:-1]}."
            entry = HelpEntry(
                key.removesuffix(".name"), as_override_value(usual[one.name]), meaning
            )
            sections.setdefault(key.rpartition(".")[0], []).append(entry)
    for group in groups_of(command):
        if f"{group}.name" not in {one.key for one in settings}:
            presets = f"A preset from conf/{group}: {', '.join(options_of(group))}."
            sections.setdefault(group, []).insert(0, HelpEntry(group, "NAME", presets))
    return {section: entries for section, entries in sections.items() if entries}


def groups_of(command: str) -> list[str]:
    """Return a command's Hydra groups. An experiment comes last, since it overrides the others."""
    if command not in ("train", "audit"):
        return ["data"] if command == "evaluate" else []
    groups = {option.parent.name for option in CONF.glob("*/*.yaml")}
    return sorted(groups, key=lambda group: (group == "experiment", group))


def options_of(group: str) -> list[str]:
    return sorted(option.stem for option in CONF.glob("*/*.yaml") if option.parent.name == group)
