"""Show a result that is a table as a pandas DataFrame, or as HTML in a notebook."""

from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_MAX_HTML_ROWS = 100


class ResultTable:
    """A mixin. A subclass implements `records`, and may override `_footnotes`."""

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

    def _footnotes(self) -> list[str]:
        """Return lines of plain text to show under the table in a notebook."""
        return []

    def _repr_html_(self) -> str:
        records, notes = self.records(), self._footnotes()
        if len(records) > _MAX_HTML_ROWS:
            notes = [f"The first {_MAX_HTML_ROWS} of {len(records):,} rows.", *notes]
        shown = records[:_MAX_HTML_ROWS]
        columns = list(dict.fromkeys(key for record in shown for key in record))
        head = "".join(_element("th", column) for column in columns)
        rows = ("".join(_element("td", one.get(key)) for key in columns) for one in shown)
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        # The classes keep a notebook from reading text between dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
            f"{''.join(_element('p', note) for note in notes)}</div>"
        )


def _element(tag: str, value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    return f"<{tag}>{escape(text.encode(errors='backslashreplace').decode())}</{tag}>"
