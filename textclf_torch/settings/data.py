"""The `data.*` settings: where a run's rows come from, and how they are read and split."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from textclf_torch._core.validation import Share, Size, checked
from textclf_torch.errors import InputError
from textclf_torch.settings.declaration import (
    CheckedSettings,
    Condition,
    Keyword,
    PathName,
    Paths,
    documented,
    setting,
    settings_of,
)
from textclf_torch.settings.fit import FitSettings, Names, as_names

# The settings that name a column which describes each row, but is not a feature or a label.
ROW_ROLES = ("group", "time", "weight")
_NEWSGROUPS = Condition(lambda s: s.newsgroups, 'with `data="newsgroups"`')
_FILES = Condition(lambda s: not s.newsgroups, 'without `data="newsgroups"`')
_HAS_TEST = Condition(lambda s: s.test is not None, "beside `test`")
_HAS_VALIDATION = Condition(lambda s: s.validation is not None, "beside `validation`")
_NOT_FEW_LABELS = ("evaluate", "audit")

Column = Annotated[str, Meta(min_length=1, description="a column's name")] | None
_Errors = Literal["strict", "replace", "backslashreplace", "ignore"]


def _training_setting(key: str, default: Any, **rules: Any) -> Any:
    """Declare a setting that only training uses, so the `evaluate` command refuses it."""
    return setting(key, default, unused_by=["evaluate"], **rules)


@dataclass(frozen=True)
class DataSettings(CheckedSettings):
    """Which files a run's rows come from, and how they are split."""

    data: Literal["files", "newsgroups"] = setting("data.name", "files")
    """The source of the rows: your own files, or the 20 Newsgroups data set."""
    train: Paths = _training_setting("data.train", None, ignored=[_NEWSGROUPS])
    """The training rows: a file, a folder of classes, a glob or a list of these. By default they
    are the bundled sample."""
    validation: Paths = _training_setting("data.validation", None)
    """Labelled rows for early stopping, for tuning thresholds and for ranking a sweep."""
    test: Paths = setting("data.test", None, ignored=[_NEWSGROUPS])
    """The labelled rows to score: a file, a folder of classes, a glob or a list of these."""
    label_names: PathName | None = setting("data.label_names", None, unused_by=_NOT_FEW_LABELS)
    """A table that lists the labels in a "label" column, with an optional "description" column. A
    model with an encoder learns from these names, so `train` may then be left out."""
    unlabelled: Paths = setting("data.unlabelled", None, unused_by=_NOT_FEW_LABELS)
    """Texts with no label, for a model with an encoder to learn from."""
    weak_labels: Names = _training_setting("data.weak_labels", None, needs="train")
    """Columns of cheaper labels. The rows that have a value in `label` are the trusted ones."""
    train_labels: Paths = _training_setting("data.train_labels", None, needs="train")
    """A file with a label on each line, if `train` has only texts."""
    validation_labels: Paths = _training_setting("data.validation_labels", None, needs="validation")
    """A file with a label on each line, if `validation` has only texts."""
    test_labels: Paths = setting("data.test_labels", None, needs="test")
    """A file with a label on each line, if `test` has only texts."""
    test_size: Share = _training_setting("data.test_size", 0.2, ignored=[_NEWSGROUPS, _HAS_TEST])
    """The share of the rows to hold out for testing when there is no `test`. With 0, the model
    trains on all the rows."""
    validation_size: Share | None = _training_setting(
        "data.validation_size", None, ignored=[_HAS_VALIDATION]
    )
    """The share of the training rows to hold out for validation. By default it is 0.2 in a sweep
    that needs validation rows, 0.1 with `patience`, and otherwise 0."""
    split_seed: Size = _training_setting("data.split_seed", 0)
    """The seed that chooses the held-out rows, and which rows go in each fold."""
    group_duplicates: bool = setting("data.group_duplicates", FitSettings.group_duplicates)
    """Keep duplicates of a text on the same side of every split, and resample them together for
    confidence intervals."""
    group_near_duplicates: bool = setting(
        "data.group_near_duplicates", FitSettings.group_near_duplicates
    )
    """Treat texts as copies even if they differ in a link, a handle, a number or a few words."""
    # In a class with fewer rows, holding out even one takes away much of its training data. The
    # held-out score is then far below the score of a model that was trained on all the rows.
    min_class_rows: Size = _training_setting("data.min_class_rows", 5)
    """If the typical class has fewer distinct rows than this, no test rows are held out, and the
    model trains on all the rows."""
    group: Column = setting("data.group", None, ignored=[_NEWSGROUPS])
    """A column such as the author. Rows with the same value stay on the same side of every split,
    and are resampled together for confidence intervals."""
    time: Column = _training_setting("data.time", None, ignored=[_NEWSGROUPS])
    """A column of dates or numbers. Every split then holds out the latest rows."""
    time_format: str | None = _training_setting(
        "data.time_format", None, needs="time", verbatim=True
    )
    """How the times are written, such as %d%m%Y or "number". By default this is inferred from
    the cells."""
    weight: Column = _training_setting("data.weight", None, ignored=[_NEWSGROUPS])
    """A column of row weights. They apply to the fit, to validation scores and to tuning, but not
    to test scores."""
    id_column: Column = setting("id_column", None, ignored=[_NEWSGROUPS], unused_by=["evaluate"])
    """A column that identifies each row, by which the update command knows a row even if its text
    was edited. By default it is the column "id", if there is one."""
    history: PathName | None = setting("data.history", None, unused_by=[*_NOT_FEW_LABELS, "update"])
    """The history.json of an updated run, with the rows and corrections to apply to the files. The
    update command sets this, so that its run can be repeated from its config.yaml."""
    streaming: bool = setting("data.streaming", False, unused_by=["audit"])
    """Read the rows in batches, so that memory does not grow with the corpus."""
    scratch: PathName | None = setting(
        "data.scratch", None, needs="streaming", unused_by=["evaluate", "audit"]
    )
    """The folder where streaming keeps its temporary term counts. By default it is the run's
    folder."""
    archive: PathName | None = setting("data.archive", None, ignored=[_FILES])
    """A local copy of 20news-bydate.tar.gz. By default scikit-learn downloads it."""
    strip: bool = setting("data.strip", True, ignored=[_FILES])
    """Remove the headers, footers and quotes of newsgroup posts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.streaming and self.history:
            raise InputError("`history` needs all rows in memory. Run without `streaming=True`.")
        if self.streaming:
            self.refuse_row_columns()
        if self.unlabelled is not None and self.uses_sample:
            raise InputError(
                "`unlabelled` needs labels to learn, but none were given. Give the labels' names "
                "as `label_names`, or labelled rows as `train`."
            )

    def refuse_row_columns(self) -> None:
        """Raise InputError if `group`, `time` or `weight` is set. Streaming cannot use them."""
        if roles := list(self.row_columns.values()):
            raise InputError(
                f"`{roles[0]}` needs all rows in memory, in one process. Remove it, or run without "
                "`streaming=True` and torchrun."
            )

    @property
    def row_columns(self) -> dict[str, str]:
        """The columns of groups, times and weights, each with its setting: {"author": "group"}."""
        return {name: role for role in ROW_ROLES if (name := getattr(self, role))}

    @property
    def weak_sources(self) -> list[str]:
        return as_names("weak_labels", self.weak_labels)

    @property
    def sources(self) -> dict[str, Any]:
        """The input paths that were given, by the name of their setting: {"train": "a.csv"}."""
        names = [declared.name for declared in settings_of(self) if declared.takes_path]
        names.remove("scratch")  # This is a folder that the run makes, and not an input.
        return {name: path for name in names if (path := getattr(self, name)) is not None}

    @property
    def newsgroups(self) -> bool:
        return self.data == "newsgroups"

    @property
    def uses_sample(self) -> bool:
        """Whether to train on the bundled sample, because the user gave no training data."""
        return self.train is None and self.label_names is None and not self.newsgroups

    @property
    def held_out_share(self) -> float:
        """The share of `train` that becomes the test set."""
        return self.test_size if self.test is None and not self.newsgroups else 0.0


def _label_setting(key: str, default: Any, **rules: Any) -> Any:
    """Declare a setting about labels, which `predict` accepts and ignores.

    That lets a user pass the same reading options to every command.
    """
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
    """The column of texts. If several columns are listed, their cells are joined by line breaks."""
    label: str | Sequence[str] = _label_setting("data.label", "label")
    """The column of labels. Several columns may be listed if each holds 0 and 1 for one label, or
    a tag, or one level of a path such as a topic and a subtopic. With `multilabel=False`, their
    cells are joined into one class, like a/b."""
    columns: Sequence[str] | None = setting("data.columns", None)
    """The columns' names, in order, for a table with no header or for JSON rows that are lists."""
    label_separator: str | None = _label_setting("data.label_separator", None, verbatim=True)
    """The text that separates several labels in one cell, such as "|" in billing|refund."""
    multilabel: bool | None = _label_setting("data.multilabel", None)
    """Whether a row can have several labels. By default this is inferred from the file."""
    encoding: str = setting("data.encoding", "utf-8")
    """The files' text encoding: any Python codec, such as cp1252, utf-16 or gb18030. It is never
    guessed."""
    format: Keyword = setting("data.format", "auto")
    """The file's format, if its name does not show it. Give the format's usual suffix, such as
    "csv", "jsonl" or "parquet", or else "fasttext", or "lines" for a text on each line."""
    delimiter: str | None = setting("data.delimiter", None, verbatim=True)
    """The character between the cells of a CSV file, or "tab". By default it is inferred."""
    quoting: Literal["auto", "csv", "none"] = setting("data.quoting", "auto")
    """How to read quotes in a CSV or TSV file. With "csv" they enclose cells, and with "none" they
    are plain text. "auto" is "csv", except in a TSV file whose quotes do not pair up."""
    sheet: str | None = setting("data.sheet", None)
    """The sheet to read in a workbook, or the key to read in a JSON file that holds several splits.
    By default it is the first visible sheet that has the columns."""
    quote: str = setting("data.quote", '"', verbatim=True)
    """The character that encloses a CSV cell."""
    encoding_errors: _Errors = setting("data.encoding_errors", "strict")
    """What to do with bytes that are not in the encoding, as in Python's codecs."""
    label_vectors: bool | None = _label_setting("data.label_vectors", None)
    """Whether a label cell such as [0, 1] is a 0/1 vector, and not a list of label ids. By default
    this is inferred from the file."""
    skip_unlabelled: bool | None = _label_setting("data.skip_unlabelled", None)
    """Whether to skip multilabel rows that have no label. By default they are kept, with a
    warning, but if they are most of the training rows, this must be set."""
    exclude_labels: str | Sequence[str] | None = _label_setting("data.exclude_labels", None)
    """Labels to leave out. A row that has no other label is left out too."""
    decimal: Literal[".", ","] | None = setting("data.decimal", None, verbatim=True)
    """The decimal mark in columns of numbers. By default it is inferred for each column."""
    where: Mapping[str, Any] | None = _label_setting("data.where", None)
    """Keep only the labelled rows that have these values, whatever their case, as in
    `where={"state": "done"}`. A list of values allows any of them."""
    skip_bad_lines: bool = setting("data.skip_bad_lines", False)
    """Skip the lines of JSON Lines that are not valid, and name them in a warning."""
    merge_labels: bool | None = _label_setting("data.merge_labels", None)
    """Whether labels that differ only in case, spacing, invisible marks, or a final period or .0
    are one class. By default they are. If labels are single letters that differ in case, such as
    C and c, this must be set."""
    level_separator: str | None = _label_setting("data.level_separator", None, verbatim=True)
    """The text that separates the levels of a label, such as " > " in billing > refund."""
    votes: bool = _label_setting("data.votes", False)
    """Whether each column in `label` counts the votes for one class."""
    trained_decimals: Mapping[str, str] | None = setting(None, None)
    """The decimal mark that each column had in the training file. It is used if a column's cells
    could be read with either mark, as 2.500 can. The commands take it from the model."""

    def __post_init__(self) -> None:
        for declared in settings_of(self):
            if declared.choices or declared.type in (bool, bool | None):
                checked(declared.name, getattr(self, declared.name), declared.type)
        for name in ("text", "label", "columns", "label_separator", "level_separator"):
            if getattr(self, name) in ("", [], ()):
                raise InputError(f"`{name}` is empty. Give it a value, or leave it out.")
        if isinstance(self.columns, str):
            raise InputError('`columns` takes a list, such as `columns=["label", "text"]`.')
        if not isinstance(self.quote, str) or len(self.quote) != 1 or self.quote in " \r\n\t;|,":
            raise InputError(
                "`quote` takes one character, which cannot be a space or a delimiter. If the file "
                'has no quoting, set `quoting="none"`.'
            )
        if not isinstance(self.where, Mapping | None):
            raise InputError("`where` takes a value for each column, such as {state: done}.")
        separator = self.separator
        if separator is not None and (len(separator) != 1 or separator in f'{self.quote}"\r\n'):
            raise InputError('`delimiter` takes one character other than a quote, or "tab".')
        if self.votes and len(self.label_columns) < 2:
            raise InputError(
                "`votes` needs a column of counts for each class. List them, as in "
                '`label=["positive", "negative"]`.'
            )
        if self.votes and (self.multilabel or self.label_separator or self.exclude_labels):
            raise InputError(
                "`votes` gives each row one class, from the columns in `label`. So it cannot be "
                "used with `multilabel`, `label_separator` or `exclude_labels`."
            )
        if self.level_separator and (self.multilabel or self.label_separator or self.votes):
            raise InputError(
                "`level_separator` gives each row one path, so it cannot be used with "
                "`multilabel`, `label_separator` or `votes`."
            )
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
        """The setting `where`, as a list of the allowed values for each column."""
        return {
            str(name): list(values) if isinstance(values, list | tuple) else [values]
            for name, values in (self.where or {}).items()
        }

    @property
    def separator(self) -> str | None:
        """The CSV delimiter as a single character, or None if it must be inferred."""
        if self.delimiter is None:
            return "\t" if self.format == "tsv" else None
        return "\t" if self.delimiter in ("tab", "\\t") else str(self.delimiter)

    @property
    def asks_for_multilabel(self) -> bool:
        """Whether the options alone make the data multilabel, whatever its cells hold."""
        has_one_class = self.multilabel is False or self.votes or self.level_separator
        several = len(self.label_columns) > 1 and not has_one_class
        return bool(self.multilabel or self.label_separator or several)


def _names(value: str | Sequence[str]) -> tuple[str, ...]:
    # A command line turns a column named 2024 into a number.
    return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)


# The names of the data settings that `evaluate` refuses, because only training uses them.
TRAINING_ONLY = [
    declared.name for declared in settings_of(DataSettings) if "evaluate" in declared.unused_by
]
