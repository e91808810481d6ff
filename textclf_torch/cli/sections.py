"""A config's sections as checked records."""

import os
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar, get_args, get_origin

from textclf_torch.cli.composition import Config
from textclf_torch.data import ReadOptions, find_files
from textclf_torch.errors import InputError

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_PARTS = ("train", "validation", "test")
_SOURCES = (*_PARTS, *(f"{part}_labels" for part in _PARTS), "archive")


def require(holds: bool, key: str, value: Any, expected: str) -> None:
    if not holds:
        raise InputError(f"{key}={value} is not valid: it must be {expected}.")


def section(config: Config, name: str) -> Config:
    values = config.get(name, {})
    if not isinstance(values, dict):
        raise InputError(f"{name} holds several settings. Set one of them, as in {name}.KEY=VALUE.")
    return values


def refuse_unknown(values: Config, known: Iterable[str], prefix: str = "") -> None:
    for name in sorted(values.keys() - set(known)):
        raise InputError(f"There is no setting {prefix}{name}. --help lists them all.")


def record(kind: type[T], values: Config, prefix: str = "") -> T:
    """Build a dataclass from the values that it names, checking each against its annotation."""
    given = {}
    for field in fields(kind):  # type: ignore[arg-type]
        key = prefix + field.name
        if field.name not in values:
            if field.default is MISSING:
                raise InputError(f"The config lacks {key}. Start from a run's config.yaml.")
            continue
        value = given[field.name] = values[field.name]
        types = [get_origin(one) or one for one in get_args(field.type) or (field.type,)]
        fits = type(value) in types or (type(value) is int and float in types)
        require(fits, key, "null" if value is None else value, _KINDS[types[0]])
    return kind(**given)


def names_of(*kinds: type) -> list[str]:
    return [field.name for kind in kinds for field in fields(kind)]


def section_record(kind: type[T], config: Config, name: str) -> T:
    values = section(config, name)
    refuse_unknown(values, names_of(kind), f"{name}.")
    return record(kind, values, f"{name}.")


def read_options(config: Config, *others: type) -> ReadOptions:
    """Return how to read files. `others` are the records that the rest of `data` may fill."""
    values = section(config, "data")
    refuse_unknown(values, names_of(ReadOptions, *others), "data.")
    for name in "multilabel", "label_vectors", "skip_unlabelled":
        value = values.get(name)
        require(value in (None, True, False), f"data.{name}", value, "true or false")
    return ReadOptions(**{name: values[name] for name in names_of(ReadOptions) if name in values})


def absolute(path: str | list[str]) -> Any:
    if isinstance(path, list):
        return list(map(absolute, path))
    return path if path == "-" else os.path.abspath(os.path.expanduser(path))


@dataclass(frozen=True)
class Data:
    """Where the rows come from, and how they are split."""

    name: str = "files"
    train: str | list[str] | None = None
    validation: str | list[str] | None = None
    test: str | list[str] | None = None
    train_labels: str | list[str] | None = None
    validation_labels: str | list[str] | None = None
    test_labels: str | list[str] | None = None
    test_size: float = 0.2
    validation_size: float | None = None
    split_seed: int = 0
    streaming: bool = False
    scratch: str | None = None
    archive: str | None = None
    strip: bool = True

    def __post_init__(self) -> None:
        require(self.name in ("files", "newsgroups"), "data", self.name, "files or newsgroups")
        require(self.split_seed >= 0, "data.split_seed", self.split_seed, "0 or more")
        for name in "test_size", "validation_size":
            share = getattr(self, name)
            require(0 <= (share or 0) < 1, f"data.{name}", share, "a fraction, such as 0.2")
        if self.name == "newsgroups":
            self.refuse(("train", "test", "test_size"), "with data=newsgroups")
        else:
            self.refuse(("archive", "strip"), "without data=newsgroups")
        for part in _PARTS:
            if getattr(self, part) is None:
                self.refuse((f"{part}_labels",), f"without data.{part}")
        if self.test is not None:
            self.refuse(("test_size",), "beside data.test")
        if self.validation is not None:
            self.refuse(("validation_size",), "beside data.validation")
        if not self.streaming:
            self.refuse(("scratch",), "without data.streaming=true")

    def refuse(self, names: Iterable[str], reason: str, fix: str = "Remove it.") -> None:
        for name in names:
            if (value := getattr(self, name)) != getattr(Data, name):
                raise InputError(f"data.{name}={value} has no effect {reason}. {fix}")

    @property
    def held_out_share(self) -> float:
        """The share of `train` that becomes the test set."""
        return self.test_size if self.test is None and self.name == "files" else 0.0

    def located(self) -> Config:
        """Check that the files exist, and return their paths as they read from any folder."""
        paths = {name: path for name in _SOURCES if (path := getattr(self, name)) is not None}
        for name, path in paths.items():
            try:
                find_files(path)
            except InputError as error:
                raise InputError(f"data.{name}: {error}") from None
        return {name: absolute(path) for name, path in paths.items()}


@dataclass(frozen=True)
class Beta:
    beta: float


@dataclass(frozen=True)
class Report:
    top_terms: int = 10
    mistakes: int = 20
    tensorboard: bool = True

    def __post_init__(self) -> None:
        for name in "top_terms", "mistakes":
            require(getattr(self, name) >= 0, f"report.{name}", getattr(self, name), "0 or more")


@dataclass(frozen=True)
class Device:
    device: str = "auto"

    def __post_init__(self) -> None:
        from textclf_torch.settings import Settings

        Settings(device=self.device).check()


@dataclass(frozen=True)
class Scoring:
    """`options` are the keyword arguments of `evaluation.evaluate`."""

    options: Config
    report: Report

    @classmethod
    def of(cls, config: Config) -> "Scoring":
        from textclf_torch.evaluation import Accumulator
        from textclf_torch.evaluation.intervals import Bootstrap

        report = section_record(Report, config, "report")
        options = vars(section_record(Bootstrap, config, "bootstrap"))
        options = options | vars(section_record(Beta, config, "evaluation"))
        # It checks its arguments, which would otherwise be refused only after the fit.
        Accumulator(["any"], **options)
        return cls(options, report)


def required(value: T | None, key: str, example: str) -> T:
    if value is None:
        raise InputError(f"{key} is missing. Add {key}={example}; --help has examples.")
    return value
