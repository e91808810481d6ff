"""The settings that belong to jobs and not to a fit, as records that check themselves."""

import os
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from textclf_torch._core.settings import MIN_CLASS_ROWS, Metric, Settings
from textclf_torch._core.validation import (
    Count,
    Device,
    Fraction,
    NonNegative,
    Share,
    Size,
    checked_fields,
    refuse_changed,
)
from textclf_torch.data import find_files
from textclf_torch.errors import InputError
from textclf_torch.evaluation.intervals import BETA, CONFIDENCE, RESAMPLES, Bootstrap, check_beta

Paths = Annotated[str | list[str] | None, Meta(description="a path, or a list of paths")]
Column = Annotated[str, Meta(min_length=1, description="a column's name")] | None
ROW_ROLES = ("group", "time", "weight")
_PARTS = ("train", "validation", "test")


def pick(kind: Any, values: dict[str, Any]) -> Any:
    """Build a dataclass from those of the values that it has fields for."""
    return kind(**{one.name: values[one.name] for one in fields(kind) if one.name in values})


def required(value: Any, name: str, example: str) -> Any:
    if value is None:
        raise InputError(f"`{name}` is missing. Add `{name}={example}`.")
    return value


def absolute(path: Any) -> Any:
    if isinstance(path, list):
        return list(map(absolute, path))
    return path if path == "-" else os.path.abspath(os.path.expanduser(path))


class Checked:
    def __post_init__(self) -> None:
        checked_fields(self)

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        return pick(cls, values)


@dataclass(frozen=True)
class Data(Checked):
    """Where the rows come from, and how they are split."""

    data: Literal["files", "newsgroups"] = "files"
    train: Paths = None
    validation: Paths = None
    test: Paths = None
    train_labels: Paths = None
    validation_labels: Paths = None
    test_labels: Paths = None
    test_size: Share = 0.2
    validation_size: Share | None = None
    split_seed: Size = 0
    group_duplicates: bool = Settings.group_duplicates
    min_class_rows: Size = MIN_CLASS_ROWS
    group: Column = None
    time: Column = None
    time_format: str | None = None
    weight: Column = None
    streaming: bool = False
    scratch: str | None = None
    archive: str | None = None
    strip: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for applies, names, reason in (
            (
                self.newsgroups,
                ("train", "test", "test_size", *ROW_ROLES),
                'with `data="newsgroups"`',
            ),
            (not self.newsgroups, ("archive", "strip"), 'without `data="newsgroups"`'),
            *((getattr(self, p) is None, (f"{p}_labels",), f"without `{p}`") for p in _PARTS),
            (self.test is not None, ("test_size",), "beside `test`"),
            (self.validation is not None, ("validation_size",), "beside `validation`"),
            (self.time is None, ("time_format",), "without `time`"),
            (not self.streaming, ("scratch",), "without `streaming=True`"),
        ):
            if applies:
                refuse_changed(self, names, reason)
        if self.streaming:
            self.refuse_row_columns()

    def refuse_row_columns(self) -> None:
        for role in self.row_columns.values():
            raise InputError(
                f"`{role}` needs all rows in memory, in one process. Remove it, or run without "
                "`streaming=True` and torchrun."
            )

    @property
    def row_columns(self) -> dict[str, str]:
        """The columns of groups, times and weights, each with the setting that named it."""
        return {name: role for role in ROW_ROLES if (name := getattr(self, role))}

    @property
    def newsgroups(self) -> bool:
        return self.data == "newsgroups"

    @property
    def held_out_share(self) -> float:
        """The share of `train` that becomes the test set."""
        return self.test_size if self.test is None and not self.newsgroups else 0.0

    def located(self) -> dict[str, Any]:
        """Check that the files exist, and return their paths as they read from any folder."""
        names = (*_PARTS, *(f"{part}_labels" for part in _PARTS), "archive")
        paths = {name: path for name in names if (path := getattr(self, name)) is not None}
        for name, path in paths.items():
            try:
                find_files(path)
            except InputError as error:
                raise InputError(f"`{name}`: {error}") from None
        return {name: absolute(path) for name, path in paths.items()}


@dataclass(frozen=True)
class Folds(Checked):
    n_folds: Annotated[int, Meta(ge=2, description="a whole number, 2 or more")] | None = None
    stratified: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_folds is None:
            refuse_changed(self, ["stratified"], "without `n_folds`", "Set both.")


@dataclass(frozen=True)
class Process(Checked):
    checkpoint_seconds: NonNegative | None = 60.0
    resume: str | None = None
    timeout_seconds: Annotated[float, Meta(gt=0, lt=1e9, description="a number above 0")] = 1800.0


@dataclass(frozen=True)
class Ranking(Checked):
    sweep_metric: Metric | None = None


@dataclass(frozen=True)
class Resampling(Checked):
    resamples: int = RESAMPLES
    confidence: float = CONFIDENCE
    bootstrap_seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        Bootstrap(**self.arguments)

    @property
    def arguments(self) -> dict[str, Any]:
        """These settings as the functions of `evaluation` take them."""
        return {
            "resamples": self.resamples,
            "confidence": self.confidence,
            "seed": self.bootstrap_seed,
        }


@dataclass(frozen=True)
class Scoring(Resampling):
    beta: float = BETA
    top_terms: Size = 10
    mistakes: Size = 20
    tensorboard: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_beta(self.beta)


@dataclass(frozen=True)
class SavedModel(Checked):
    model: str | None = None
    device: Device = "auto"
    encoder: str | None = None


@dataclass(frozen=True)
class Prediction(Checked):
    input: Paths = None
    output: str | None = None
    overwrite: bool = False
    id_column: str | int | None = None
    keep_columns: bool = False
    top_k: Count | None = None
    probabilities: bool = False
    min_confidence: Fraction | None = None
    streaming: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_changed(self, ["streaming"], "in predict, which always streams")
        if self.keep_columns:
            refuse_changed(self, ["id_column"], "beside `keep_columns=True`, which keeps them all")


@dataclass(frozen=True)
class Export(Checked):
    model: str | None = None
    output: str | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class PairedTests(Checked):
    runs: Paths = None
    metric: str = "accuracy"
    correction: str = "holm"
    alpha: float = 0.05
    label_separator: str | None = None
    group: Column = None
    encoding: str = "utf-8"


@dataclass(frozen=True)
class Question(Checked):
    model: str | None = None
    text: str | None = None
    label: Any = None
    against: Any = None
    columns: dict[str, Any] | None = None
    top_k: Count = 10
    json: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text is None:
            refuse_changed(self, ["columns"], "without `text`", "Add the row's text.")
        if self.against is not None and self.text is None:
            raise InputError("`against` compares two labels' scores for one text. Add `text=`.")


@dataclass(frozen=True)
class Audit(Checked):
    input: Paths = None
    similarity: Annotated[float, Meta(ge=0.5, le=1, description="from 0.5 to 1")] = 0.8
    to_label: Count = 1000
    significance: Annotated[float, Meta(gt=0, lt=1, description="between 0 and 1")] = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input is None:
            fix = "Name the unlabelled texts with `input=FILE`."
            refuse_changed(self, ("to_label", "significance"), "without `input`", fix)
