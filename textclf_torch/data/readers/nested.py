"""Follow a dotted path into nested values, such as responses.label.0.value."""

from collections.abc import Iterable
from typing import Any

from textclf_torch.data.readers.request import normalize_name


def find(value: Any, path: str) -> Any:
    """Return what the path leads to, or None. A key with dots in its name wins over a path."""
    if isinstance(value, list):
        key, _, rest = path.partition(".")
        within = key.removeprefix("-").isdecimal() and -len(value) <= int(key) < len(value)
        child = value[int(key)] if within else None
    elif isinstance(value, dict) and (start := root(value, path)):
        child, rest = value[start[0]], start[1]
    else:
        return None
    return find(child, rest) if rest else child


def root(names: Iterable[Any], path: str) -> tuple[Any, str] | None:
    """Return the longest of the names that the path starts with, and the rest of the path."""
    known, steps = {normalize_name(name): name for name in names}, path.split(".")
    for n in range(len(steps), 0, -1):
        if (start := normalize_name(".".join(steps[:n]))) in known:
            return known[start], ".".join(steps[n:])
    return None
