"""Write the tables of docs/reference/configuration.md from the settings' declarations.

    python scripts/settings_tables.py

A table follows a comment that names a command and its sections: <!-- settings: train penalty -->.
A dot stands for the settings that have no section.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from textclf_torch.cli.help import help_sections  # noqa: E402
from textclf_torch.cli.messages import as_overrides  # noqa: E402

PAGE = ROOT / "docs" / "reference" / "configuration.md"
_TABLE = re.compile(r"^(<!-- settings: (.+) -->\n)(?:\n?\|.*\n)*", re.MULTILINE)


def table(command: str, *sections: str) -> str:
    lines = ["| key | default | meaning |", "| --- | --- | --- |"]
    for section in sections:
        for key, default, meaning in help_sections(command)[section.strip(".")]:
            meaning = re.sub("`.+?`", lambda name: f"`{as_overrides(name[0], command)}`", meaning)
            meaning = re.sub(r'"(\S+?)"(?![^`]*`(?:[^`]*`[^`]*`)*[^`]*$)', r"`\1`", meaning)
            meaning = re.sub(r"\w+\._target_", r"`\g<0>`", meaning)
            meaning = _without_repeated_choices(meaning)
            shown = "" if default in ("null", "NAME") else f"`{default}` "
            lines.append(f"| `{key}` | {shown}| {meaning} |")
    return "\n".join(lines) + "\n"


def _without_repeated_choices(meaning: str) -> str:
    sentences, _, choices = meaning.partition(" The choices are ")
    named = all(choice in sentences for choice in re.findall("`.+?`", choices))
    return sentences if named else f"{sentences} One of {choices}"


def with_tables(page: str) -> str:
    return _TABLE.sub(lambda found: f"{found[1]}\n{table(*found[2].split())}", page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
