"""Format texts, names and counts for messages, and tabular results for pandas and notebooks."""

import os
import re
import shlex
import unicodedata
import warnings
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from textclf_torch.errors import DataWarning

if TYPE_CHECKING:
    import pandas as pd

_MAX_HTML_ROWS = 100
_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")
# These invisible characters switch the text that follows to right-to-left or left-to-right.
_DIRECTION_OVERRIDES = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Make a user's text safe to print in a terminal, by escaping its control characters."""
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in _DIRECTION_OVERRIDES
        else char
        for char in text
    )


def display_width(text: str) -> int:
    """Return a text's width in a terminal. A Chinese character takes 2, and a combining mark 0."""
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
        if unicodedata.category(char) not in ("Mn", "Me", "Cf")
    )


def shorten(text: str, columns: int = 40) -> str:
    """Return a printable version of a text that is at most `columns` wide.

    The middle of a long text is replaced by "...", because names often differ only at the end.
    """
    # A text may have millions of characters, so cut out most of the middle before escaping it.
    reach = 10 * columns
    text = printable(text if len(text) <= 2 * reach else text[:reach] + text[-reach:])
    if display_width(text) <= columns:
        return text
    head, tail = text[: columns // 2 - 1], text[len(text) - (columns - 3) // 2 :]
    while display_width(head + tail) > columns - 3:
        head, tail = head[:-1], tail[1:]
    return f"{head}...{tail}"


def listing(names: Sequence[str], most: int = 30) -> str:
    """Join at most `most` names for a message, as in "a, b and 7 more". No names give "none"."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "none") + more


def count_of(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 row" or "2,500 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shell_join(*arguments: str) -> str:
    """Write arguments as the user would type them in this system's shell."""
    if os.name != "nt":
        return shlex.join(arguments)
    # Both cmd.exe and PowerShell take double quotes, and neither treats a backslash specially.
    return " ".join(
        text if _PLAIN_ON_WINDOWS.fullmatch(text) else '"' + text.replace('"', '\\"') + '"'
        for text in arguments
    )


def warn(message: str) -> None:
    """Issue a `DataWarning`."""
    warnings.warn(message, DataWarning, stacklevel=2)


class ResultTable:
    """A mixin that gives a tabular result `to_frame()`, and displays it as a table in a notebook.

    A subclass implements `records`, and may override `_headlines` and `_footnotes`.
    """

    def records(self) -> list[dict[str, Any]]:
        """Return the rows, each a dictionary from column name to value."""
        raise NotImplementedError

    def to_frame(self) -> "pd.DataFrame":
        """Return the rows of `records` as a pandas DataFrame."""
        try:
            import pandas as pd
        except ImportError:
            raise ImportError("to_frame() needs pandas. Install it: pip install pandas") from None
        return pd.DataFrame(self.records())

    def _headlines(self) -> list[str]:
        """Return lines of plain text to show above the table in a notebook."""
        return []

    def _footnotes(self) -> list[str]:
        """Return lines of plain text to show under the table in a notebook."""
        return []

    def _repr_html_(self) -> str:
        records = self.records()
        notes = self._footnotes()
        if len(records) > _MAX_HTML_ROWS:
            notes = [f"The first {_MAX_HTML_ROWS} of {len(records):,} rows are shown.", *notes]
        shown = records[:_MAX_HTML_ROWS]
        columns = list(dict.fromkeys(key for record in shown for key in record))
        head = "".join(_element("th", column) for column in columns)
        rows = ("".join(_element("td", record.get(key)) for key in columns) for record in shown)
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        # These CSS classes stop a notebook from rendering text between dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"{''.join(_element('p', line) for line in self._headlines())}"
            f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
            f"{''.join(_element('p', note) for note in notes)}</div>"
        )


def _element(tag: str, value: Any) -> str:
    if value is None:
        text = ""
    elif isinstance(value, float):
        text = f"{value:.4g}"
    else:
        text = str(value)
    return f"<{tag}>{escape(text.encode(errors='backslashreplace').decode())}</{tag}>"
