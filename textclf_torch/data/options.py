"""How to read a file: the `data.*` settings."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from textclf_torch.errors import InputError

QUOTING = ("auto", "csv", "none")


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the `data.*` setting of the same name. None means "as the file shows"."""

    text: str | Sequence[str] = "text"
    label: str | Sequence[str] = "label"
    columns: Sequence[str] | None = None
    label_separator: str | None = None
    multilabel: bool | None = None
    encoding: str = "utf-8"
    format: str = "auto"
    delimiter: str | None = None
    quoting: str = "auto"
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.quoting not in QUOTING:
            raise InputError(f"data.quoting={self.quoting} is not one of: {', '.join(QUOTING)}.")
        for name in ("text", "label", "columns", "label_separator"):
            if getattr(self, name) in ("", [], ()):
                raise InputError(f"data.{name} is empty. Give it a value, or leave it out.")
        if isinstance(self.columns, str):
            raise InputError("data.columns takes a list, such as data.columns=[label,text].")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError("data.delimiter takes one character, or the word tab.")
        if self.multilabel is False and self.asks_for_multilabel:
            raise InputError(
                "data.multilabel=false conflicts with data.label_separator and with a list of "
                "columns in data.label. Remove one of them."
            )
        try:
            io.TextIOWrapper(io.BytesIO(), encoding=self.encoding)
        except (LookupError, TypeError):
            raise InputError(
                f"data.encoding={self.encoding} is not a text encoding. "
                "Common ones are utf-8, cp1252, latin-1, utf-16 and gb18030."
            ) from None

    @property
    def text_columns(self) -> tuple[str, ...]:
        return _names(self.text)

    @property
    def label_columns(self) -> tuple[str, ...]:
        return _names(self.label)

    @property
    def separator(self) -> str | None:
        """The delimiter as a character, where the settings fix it."""
        if self.delimiter is None:
            return "\t" if self.format == "tsv" else None
        return "\t" if self.delimiter in ("tab", "\\t") else str(self.delimiter)

    @property
    def asks_for_multilabel(self) -> bool:
        return bool(self.multilabel or self.label_separator or len(self.label_columns) > 1)


def _names(value: str | Sequence[str]) -> tuple[str, ...]:
    # A command line turns a column named 2024 into a number.
    return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)
