"""The settings that say how to read a file."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from textclf_torch._core.validation import checked
from textclf_torch.errors import InputError
from textclf_torch.settings.declaration import Keyword, documented, setting, settings_of

Column = Annotated[str, Meta(min_length=1, description="a column's name")] | None
_Errors = Literal["strict", "replace", "backslashreplace", "ignore"]


def _of_labels(key: str, default: Any, **rules: Any) -> Any:
    # predict accepts these and ignores them, so that one set of options serves every command.
    return setting(key, default, unused_by=["predict"], **rules)


@documented
@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. In a command, each argument is the `data.*` setting of its name.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> ReadOptions(text=["title", "body"], label_separator="|").text_columns
    ('title', 'body')
    """

    text: str | Sequence[str] = setting("data.text", "text")
    """The column of texts. The columns of a list are joined with line breaks."""
    label: str | Sequence[str] = _of_labels("data.label", "label")
    """The column of labels. A list names columns of 0 and 1, of tags, or of a class's parts."""
    columns: Sequence[str] | None = setting("data.columns", None)
    """The columns' names, in order, for a table with no header or for JSON rows that are lists."""
    label_separator: str | None = _of_labels("data.label_separator", None, verbatim=True)
    """The text between several labels in one cell."""
    multilabel: bool | None = _of_labels("data.multilabel", None)
    """Whether a row has a list of labels. By default the file decides."""
    encoding: str = setting("data.encoding", "utf-8")
    """Any Python codec, such as cp1252, utf-16 or gb18030. It is never guessed."""
    format: Keyword = setting("data.format", "auto")
    """The file's format, where its name does not show it: "csv", "tsv", "json", "jsonl", "parquet",
    "arrow", "xlsx", "xls", "ods", "mbox", "wet", "fasttext" or "lines"."""
    delimiter: str | None = setting("data.delimiter", None, verbatim=True)
    """One character, or "tab". By default the file decides."""
    quoting: Literal["auto", "csv", "none"] = setting("data.quoting", "auto")
    """With "csv", quotes enclose cells, and with "none" they are text. "auto" goes by the file."""
    sheet: str | None = setting("data.sheet", None)
    """A workbook's sheet, or the key of a JSON object that holds several splits."""
    quote: str = setting("data.quote", '"', verbatim=True)
    """The character that encloses a CSV cell."""
    encoding_errors: _Errors = setting("data.encoding_errors", "strict")
    """What to do with bytes that are not in the encoding, as in Python's codecs."""
    label_vectors: bool | None = _of_labels("data.label_vectors", None)
    """Whether [0, 1] is a 0/1 vector, and not a list of label ids. By default the file decides."""
    skip_unlabelled: bool | None = _of_labels("data.skip_unlabelled", None)
    """Whether to skip multilabel rows that have no label. By default they stay, with a warning, but
    training stops to ask if they are most of the rows."""
    exclude_labels: str | Sequence[str] | None = _of_labels("data.exclude_labels", None)
    """Labels to leave out. A row that has no other label is left out too."""
    decimal: Literal[".", ","] | None = setting("data.decimal", None, verbatim=True)
    """The decimal mark in columns of numbers. By default the cells decide."""
    where: Mapping[str, Any] | None = _of_labels("data.where", None)
    """Keep only the labelled rows that have these values, whatever their case, as in
    `where={"state": "done"}`. A list of values allows any of them."""
    skip_bad_lines: bool = setting("data.skip_bad_lines", False)
    """Skip the lines of JSON Lines that are not valid, and name them in a warning."""
    merge_labels: bool | None = _of_labels("data.merge_labels", None)
    """Whether labels that differ only in case, spacing, invisible marks, or a final period or .0
    are one class. By default they are, but labels of one letter, such as C and c, stop training."""
    trained_decimals: Mapping[str, str] | None = setting(None, None)
    """The decimal mark that each column had in the training file. It decides where this file's
    cells could be read either way, as 2.500 can. The commands take it from the model."""

    def __post_init__(self) -> None:
        for one in settings_of(self):
            if one.choices or one.type in (bool, bool | None):
                checked(one.name, getattr(self, one.name), one.type)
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
