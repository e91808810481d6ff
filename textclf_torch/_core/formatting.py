"""Format users' texts, names and counts for messages and tables."""

import unicodedata
import warnings
from collections.abc import Sequence

from textclf_torch.errors import DataWarning

_DIRECTION_OVERRIDES = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Escape the characters that would move the cursor, or recolour or reorder a line."""
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in _DIRECTION_OVERRIDES
        else char
        for char in text
    )


def display_width(text: str) -> int:
    """Count terminal columns: two for a Chinese character, none for a combining mark."""
    return sum(
        1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
        if unicodedata.category(char) not in ("Mn", "Me", "Cf")
    )


def shorten(text: str, columns: int = 40) -> str:
    """Return printable text that fits. The middle is cut, since names often differ at the end."""
    # A text may have millions of characters, of which only the ends can show.
    reach = 10 * columns
    text = printable(text if len(text) <= 2 * reach else text[:reach] + text[-reach:])
    if display_width(text) <= columns:
        return text
    head, tail = text[: columns // 2 - 1], text[len(text) - (columns - 3) // 2 :]
    while display_width(head + tail) > columns - 3:
        head, tail = head[:-1], tail[1:]
    return f"{head}...{tail}"


def listing(names: Sequence[str], most: int = 30) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "none") + more


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)
