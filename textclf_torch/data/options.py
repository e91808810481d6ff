"""How to read a file."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from textclf_torch.errors import InputError

_CHOICES: dict[str, tuple[object, ...]] = {
    "quoting": ("auto", "csv", "none"),
    "decimal": (".", ",", None),
    "encoding_errors": ("strict", "replace", "backslashreplace", "ignore"),
    **dict.fromkeys(("multilabel", "label_vectors", "skip_unlabelled"), (True, False, None)),
}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. In a command, each argument is the `data.*` setting of its name.

    Parameters
    ----------
    text
        The column of texts. Several are joined by line breaks.
    label
        The column of labels, or several: of 0 and 1, of tags, or of the parts of a class's name.
    columns
        Names, in order, for a table with no header or for JSON rows that are lists.
    label_separator
        Splits a cell into several labels.
    multilabel
        Whether a row has a list of labels. None is as the file shows.
    encoding
        Any Python codec. It is never guessed.
    format
        "csv", "tsv", "json", "jsonl", "parquet", "arrow", "xlsx", "mbox", "fasttext" or "lines".
    delimiter
        One character, or "tab". None is as the file shows.
    quoting
        "csv", or "none" if quotes are plain text.
    sheet
        A workbook's sheet, or the key of a JSON object of splits.
    quote
        The character that encloses a CSV cell.
    encoding_errors
        For bytes outside the encoding: "strict", "replace", "backslashreplace" or "ignore".
    label_vectors
        Whether `[0, 1]` is a 0/1 vector or a list of label ids. None is as the file shows.
    skip_unlabelled
        Whether to skip rows with an empty list of labels. None keeps them, with a warning.
    exclude_labels
        Labels to leave out, with the rows that have no other.
    decimal
        "." or ",", the decimal mark in columns of numbers. None is as the file shows.
    where
        A value or a list of values by column. Only labelled rows that have them are kept.

    Examples
    --------
    >>> ReadOptions(text=["title", "body"], label_separator="|").text_columns
    ('title', 'body')
    """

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
    quote: str = '"'
    encoding_errors: str = "strict"
    label_vectors: bool | None = None
    skip_unlabelled: bool | None = None
    exclude_labels: str | Sequence[str] | None = None
    decimal: str | None = None
    where: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                known = ", ".join(str(one).lower() for one in choices if one is not None)
                raise InputError(f"`{name}={value!r}` is not one of: {known}.")
        for name in ("text", "label", "columns", "label_separator"):
            if getattr(self, name) in ("", [], ()):
                raise InputError(f"`{name}` is empty. Give it a value, or leave it out.")
        if isinstance(self.columns, str):
            raise InputError('`columns` takes a list, such as `columns=["label", "text"]`.')
        if not isinstance(self.quote, str) or len(self.quote) != 1 or self.quote in " \r\n\t;|,":
            raise InputError('`quote` takes one character. For none, set `quoting="none"`.')
        if not isinstance(self.where, Mapping | None):
            raise InputError("`where` takes a value for each column, such as {state: done}.")
        separator = self.separator
        if separator is not None and (len(separator) != 1 or separator in f'{self.quote}"\r\n'):
            raise InputError("`delimiter` takes one character, or the word tab.")
        if self.multilabel is False and self.asks_for_multilabel:
            raise InputError("`multilabel=False` conflicts with `label_separator`. Remove one.")
        try:
            io.TextIOWrapper(io.BytesIO(), encoding=self.encoding)
        except (LookupError, TypeError):
            raise InputError(
                f"`encoding={self.encoding!r}` is not a text encoding. "
                "Common ones are utf-8, cp1252, latin-1, utf-16 and gb18030."
            ) from None

    @property
    def text_columns(self) -> tuple[str, ...]:
        return _names(self.text)

    @property
    def label_columns(self) -> tuple[str, ...]:
        return _names(self.label)

    @property
    def excluded(self) -> tuple[str, ...]:
        return () if self.exclude_labels is None else _names(self.exclude_labels)

    @property
    def conditions(self) -> dict[str, list[Any]]:
        given = (self.where or {}).items()
        return {
            str(name): list(one) if isinstance(one, list | tuple) else [one] for name, one in given
        }

    @property
    def separator(self) -> str | None:
        """The delimiter as a character, where the settings fix it."""
        if self.delimiter is None:
            return "\t" if self.format == "tsv" else None
        return "\t" if self.delimiter in ("tab", "\\t") else str(self.delimiter)

    @property
    def asks_for_multilabel(self) -> bool:
        several = len(self.label_columns) > 1 and self.multilabel is None
        return bool(self.multilabel or self.label_separator or several)


def _names(value: str | Sequence[str]) -> tuple[str, ...]:
    # A command line turns a column named 2024 into a number.
    return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)
