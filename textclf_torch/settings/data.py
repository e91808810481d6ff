"""The settings that say where a run's rows come from, and how they are split."""

from dataclasses import dataclass
from typing import Any, Literal

from textclf_torch._core.validation import Share, Size
from textclf_torch.errors import InputError
from textclf_torch.settings.declaration import (
    CheckedSettings,
    Condition,
    PathName,
    Paths,
    setting,
    settings_of,
)
from textclf_torch.settings.fit import FitSettings
from textclf_torch.settings.reading import Column

ROW_ROLES = ("group", "time", "weight")
_NEWSGROUPS = Condition(lambda s: s.newsgroups, 'with `data="newsgroups"`')
_FILES = Condition(lambda s: not s.newsgroups, 'without `data="newsgroups"`')
_HAS_TEST = Condition(lambda s: s.test is not None, "beside `test`")
_HAS_VALIDATION = Condition(lambda s: s.validation is not None, "beside `validation`")
_NOT_FEW_LABELS = ("evaluate", "audit")


def _of_training(key: str, default: Any, **rules: Any) -> Any:
    return setting(key, default, unused_by=["evaluate"], **rules)


@dataclass(frozen=True)
class DataSettings(CheckedSettings):
    data: Literal["files", "newsgroups"] = setting("data.name", "files")
    """The source of the rows: your own files, or the 20 Newsgroups data set."""
    train: Paths = _of_training("data.train", None, ignored=[_NEWSGROUPS])
    """The training rows: a file, a folder of classes, a glob or a list of these. By default they
    are the bundled sample."""
    validation: Paths = _of_training("data.validation", None)
    """Labelled rows for early stopping, for tuning thresholds and for ranking a sweep."""
    test: Paths = setting("data.test", None, ignored=[_NEWSGROUPS])
    """The labelled rows to score: a file, a folder of classes, a glob or a list of these."""
    label_names: PathName | None = setting("data.label_names", None, unused_by=_NOT_FEW_LABELS)
    """A table with a "label" and, if you like, a "description" column, for an encoder to learn
    from. With it, `train` may be left out."""
    unlabelled: Paths = setting("data.unlabelled", None, unused_by=_NOT_FEW_LABELS)
    """Texts with no label, for a model with an encoder to learn from."""
    train_labels: Paths = _of_training("data.train_labels", None, needs="train")
    """A file with a label on each line, if `train` has only texts."""
    validation_labels: Paths = _of_training("data.validation_labels", None, needs="validation")
    """A file with a label on each line, if `validation` has only texts."""
    test_labels: Paths = setting("data.test_labels", None, needs="test")
    """A file with a label on each line, if `test` has only texts."""
    test_size: Share = _of_training("data.test_size", 0.2, ignored=[_NEWSGROUPS, _HAS_TEST])
    """The share of the rows to hold out when there is no `test`. With 0, every row trains."""
    validation_size: Share | None = _of_training(
        "data.validation_size", None, ignored=[_HAS_VALIDATION]
    )
    """The share of the training rows to hold out for validation. By default it is 0.2 in a sweep
    that needs some, 0.1 for `patience`, and otherwise none."""
    split_seed: Size = _of_training("data.split_seed", 0)
    """The seed that chooses the held-out rows, and which rows go in each fold."""
    group_duplicates: bool = setting("data.group_duplicates", FitSettings.group_duplicates)
    """Keep copies of a text on one side of every split, and count them as one unit in intervals."""
    group_near_duplicates: bool = setting(
        "data.group_near_duplicates", FitSettings.group_near_duplicates
    )
    """Treat texts as copies even if they differ in a link, a handle, a number or a few words."""
    # With fewer rows, holding one out makes its class much weaker than the others. The held-out
    # score is then far below the model's score on new rows.
    min_class_rows: Size = _of_training("data.min_class_rows", 5)
    """If the typical class has fewer distinct rows than this, all rows train and none is tested."""
    group: Column = setting("data.group", None, ignored=[_NEWSGROUPS])
    """A column such as the author. Rows with the same value stay on the same side of every split,
    and intervals treat them as one unit."""
    time: Column = _of_training("data.time", None, ignored=[_NEWSGROUPS])
    """A column of dates or numbers. Every split then holds out the latest rows."""
    time_format: str | None = _of_training("data.time_format", None, needs="time", verbatim=True)
    """How the times are written, such as %d%m%Y or "number". By default the cells decide."""
    weight: Column = _of_training("data.weight", None, ignored=[_NEWSGROUPS])
    """A column of row weights, which apply to the fit and to everything that is tuned."""
    streaming: bool = setting("data.streaming", False, unused_by=["audit"])
    """Read the rows in batches, so that memory does not grow with the corpus."""
    scratch: PathName | None = setting(
        "data.scratch", None, needs="streaming", unused_by=["evaluate", "audit"]
    )
    """The folder where streaming keeps its counts. By default it is the run's folder."""
    archive: PathName | None = setting("data.archive", None, ignored=[_FILES])
    """A local copy of 20news-bydate.tar.gz. By default scikit-learn downloads it."""
    strip: bool = setting("data.strip", True, ignored=[_FILES])
    """Remove the headers, footers and quotes of newsgroup posts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.streaming:
            self.refuse_row_columns()
        if self.unlabelled is not None and self.uses_sample:
            raise InputError(
                "`unlabelled` needs labels to learn. Give their names as `label_names`, or "
                "labelled rows as `train`."
            )

    def refuse_row_columns(self) -> None:
        for role in self.row_columns.values():
            raise InputError(
                f"`{role}` needs all rows in memory, in one process. Remove it, or run without "
                "`streaming=True` and torchrun."
            )

    @property
    def row_columns(self) -> dict[str, str]:
        """A map from the columns of groups, times and weights to the settings that named them."""
        return {name: role for role in ROW_ROLES if (name := getattr(self, role))}

    @property
    def sources(self) -> dict[str, Any]:
        """The input files that were named, by the name of their setting."""
        names = [declared.name for declared in settings_of(self) if declared.takes_path]
        names.remove("scratch")  # This is a folder that the run makes, and not an input.
        return {name: path for name in names if (path := getattr(self, name)) is not None}

    @property
    def newsgroups(self) -> bool:
        return self.data == "newsgroups"

    @property
    def uses_sample(self) -> bool:
        """Whether the rows are the bundled sample, since no others were named."""
        return self.train is None and self.label_names is None and not self.newsgroups

    @property
    def held_out_share(self) -> float:
        """The share of `train` that becomes the test set."""
        return self.test_size if self.test is None and not self.newsgroups else 0.0


TRAINING_ONLY = [one.name for one in settings_of(DataSettings) if "evaluate" in one.unused_by]
