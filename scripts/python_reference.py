"""Write docs/reference/python.md from the docstrings of the public names.

    python scripts/python_reference.py

The public names are those that tests/release/interface.json pins.
"""

import inspect
import json
import re
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from textclf_torch.settings.run_config import settings_by_name  # noqa: E402

PAGE = ROOT / "docs" / "reference" / "python.md"
_OPENING = """# Python reference

This page is made from the docstrings, which `help()` shows too. In its examples, `texts` and
`labels` are four messages and their labels, and `model` is a `TextClassifier` that was fitted to
them. `vectorizer` is a `TextVectorizer(min_phrase_df=1)` that was fitted to the text "not bad".
`tickets.csv` is a copy of the bundled sample, and `outputs/tickets` is a run on that file."""
# A class with more arguments than this takes settings, which the manual has already.
_MANY_ARGUMENTS = 12
_SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\S.*)\n((?:    .*\n?)+)", re.MULTILINE)


def reference() -> str:
    pinned = json.loads((ROOT / "tests" / "release" / "interface.json").read_bytes())["python"]
    by_module: dict[str, dict[str, list[str]]] = {"textclf_torch": {}}
    for full_name in pinned:
        module, _, name = full_name.partition(":")
        by_module.setdefault(module, {}).setdefault(name.partition(".")[0], []).append(name)
    blocks = [_OPENING]
    described: dict[int, str] = {}
    for module, owners in by_module.items():
        blocks.append(f"## {module}")
        for owner, names in owners.items():
            inherited = []
            for name in sorted(names, key=lambda name: (name != owner, ".fit" not in name)):
                found = resolve_name(f"{module}:{name}")
                if id(found) in described:
                    inherited.append(f"`{described[id(found)]}`")
                elif callable(found) or isinstance(found, property):
                    described[id(found)] = name
                    blocks += _entry(name, found)
            if inherited:
                blocks.append(f"`{owner}` also shares {', '.join(inherited)}.")
    return "\n\n".join(blocks) + "\n"


def _entry(name: str, found: Any) -> list[str]:
    """Return the Markdown blocks for one class, function or property."""
    summary, *sections = _SECTION.split(inspect.getdoc(found) or "")
    blocks = [f"{'####' if '.' in name else '###'} {name}"]
    settings: set[str] = set()
    if callable(found) and not (inspect.isclass(found) and issubclass(found, Exception)):
        parameters = inspect.signature(found).parameters
        if inspect.isclass(found) and len(parameters) > _MANY_ARGUMENTS:
            settings = parameters.keys() & settings_by_name("train").keys()
        blocks.append(f"`{name}({_arguments(parameters, settings)})`")
    blocks.append(summary.strip())
    if settings:
        listed = ", ".join(f"`{setting}`" for setting in sorted(settings, key=str.lower))
        blocks.append(f"It takes these [settings](configuration.md): {listed}.")
    for title, content in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            blocks.append(f"```pycon\n{content.strip()}\n```")
            continue
        items = []
        for head, meaning in _ENTRY.findall(content):
            argument, _, kind = head.partition(" : ")
            if argument not in settings:
                kind = f" ({kind})" if kind else ""
                items.append(f"- `{argument}`{kind}: {' '.join(meaning.split())}")
        if items and title != "Parameters":
            blocks.append(f"{title}:")
        blocks.append("\n".join(items))
    return list(filter(None, blocks))


def _arguments(parameters: Any, settings: set[str]) -> str:
    """Write a signature's arguments without their types, and with the settings as `**settings`."""
    kept = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in parameters.items()
        if name != "self" and name not in settings
    ]
    arguments = str(inspect.Signature(kept))[1:-1]
    return ", ".join(filter(None, [arguments, "**settings" if settings else ""]))


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8", newline="\n")
