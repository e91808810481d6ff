"""The settings of scoring, comparing and auditing, and of a run apart from its fit."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from textclf_torch._core.limits import NEAR_COPY_SIMILARITY
from textclf_torch._core.validation import Count, NonNegative, Size, refuse_non_default
from textclf_torch.errors import InputError
from textclf_torch.settings.declaration import CheckedSettings, PathName, Paths, setting
from textclf_torch.settings.fit import Metric, Names
from textclf_torch.settings.reading import Column, ReadOptions

Resamples = Annotated[int, Meta(ge=0, le=10**6, description="a whole number from 0 to 1,000,000")]
Confidence = Annotated[float, Meta(gt=0, lt=1, description="a fraction such as 0.95")]
_Significance = Annotated[float, Meta(gt=0, lt=1, description="between 0 and 1, such as 0.05")]
Beta = Annotated[float, Meta(gt=0, lt=1e6, description="a positive number, such as 2")]
_Folds = Annotated[int, Meta(ge=2, description="a whole number, 2 or more")]
_Seconds = Annotated[float, Meta(gt=0, lt=1e9, description="a number above 0")]
_Similarity = Annotated[float, Meta(ge=0.5, le=1, description="from 0.5 to 1")]
_Tested = Literal[Metric, "precision", "recall", "f1"]
_AUDIT = ("audit",)
# The name under which the slices of short and long texts stand among those of the columns.
TEXT_LENGTH = "text length"


def slice_columns(slices: Names) -> dict[str, str]:
    """Return the columns that `slices` names, each mapped to that setting as the readers want."""
    names = [slices] if isinstance(slices, str) else slices or []
    if TEXT_LENGTH in names:
        raise InputError(
            f'`slices` always has "{TEXT_LENGTH}", which is no column. Remove it from the list, '
            "or rename the column."
        )
    return dict.fromkeys(names, "slices")


@dataclass(frozen=True)
class FoldSettings(CheckedSettings):
    n_folds: _Folds | None = setting("cv.folds", None)
    """Cross-validate on the training rows with this many folds. An audit uses 5 by default."""
    stratified: bool = setting("cv.stratified", True, needs="n_folds")
    """Give each class the same share of every fold."""


@dataclass(frozen=True)
class RecoverySettings(CheckedSettings):
    checkpoint_seconds: NonNegative | None = setting(
        "trainer.checkpoint_seconds", 60.0, unused_by=_AUDIT
    )
    """The seconds between checkpoints. `checkpoint_seconds=None` writes none."""
    resume: PathName | None = setting("trainer.resume", None, unused_by=_AUDIT)
    """The folder of an interrupted run to continue."""
    timeout_seconds: _Seconds = setting("trainer.timeout_seconds", 1800.0, unused_by=_AUDIT)
    """Under torchrun, how long a rank waits for the others."""


@dataclass(frozen=True)
class SweepSettings(CheckedSettings):
    sweep_metric: Metric | None = setting("sweep.metric", None, unused_by=_AUDIT)
    """The score that ranks a sweep. By default it is `metric`, or micro F1 for multilabel data."""


@dataclass(frozen=True)
class BootstrapSettings(CheckedSettings):
    resamples: Resamples = setting("bootstrap.resamples", 10_000, unused_by=_AUDIT)
    """The number of resamples. With 0 there are no bootstrap intervals."""
    confidence: Confidence = setting("bootstrap.confidence", 0.95)
    """The level of every interval."""
    bootstrap_seed: Size = setting("bootstrap.seed", 0, unused_by=_AUDIT)
    """The seed of the resamples."""

    @property
    def arguments(self) -> dict[str, Any]:
        """These settings under the names that the functions of `evaluation` take."""
        return {
            "resamples": self.resamples,
            "confidence": self.confidence,
            "seed": self.bootstrap_seed,
        }


@dataclass(frozen=True)
class ScoringSettings(BootstrapSettings):
    beta: Beta = setting("evaluation.beta", 2.0, unused_by=_AUDIT)
    """The beta of the F-beta score."""
    slices: Names = setting("evaluation.slices", None, unused_by=_AUDIT)
    """Columns of the test rows. Each value is scored separately, as are short and long texts.
    `slices=[]` gives only those two."""
    top_terms: Size = setting("report.top_terms", 10, unused_by=_AUDIT)
    """How many terms the report lists for each label."""
    mistakes: Size = setting("report.mistakes", 20, unused_by=_AUDIT)
    """How many mistakes the report shows. The most confident come first."""
    tensorboard: bool = setting("report.tensorboard", True, unused_by=_AUDIT)
    """Write the run's tensorboard/ folder."""


@dataclass(frozen=True)
class CompareSettings(CheckedSettings):
    runs: Paths = setting("runs", None)
    """Folders of runs or sweeps, globs, or any system's table with label and predicted columns."""
    metric: _Tested = setting("metric", "accuracy")
    """The score to test. McNemar's test decides accuracy, and a permutation test the others."""
    label: Any = setting("label", None)
    """The label whose "precision", "recall" or "f1" is the `metric`."""
    fail_if_worse: bool = setting("fail_if_worse", False)
    """Exit with status 3 if a later system is significantly worse than the first, overall or on a
    label or slice. In Python, read the result's gate."""
    slices: Names = setting("evaluation.slices", None, needs="fail_if_worse")
    """Columns of other systems' tables to test slices of. A run brings its own slices."""
    correction: Literal["holm", "bonferroni", "none"] = setting("correction", "holm")
    """How to correct the p-values for the number of tests, over all test sets."""
    alpha: _Significance = setting("alpha", 0.05)
    """The significance level."""
    label_separator: str | None = setting("data.label_separator", None, verbatim=True)
    """The text between several labels in a cell of another system's table."""
    group: Column = setting("data.group", None)
    """A column of other systems' tables. The tests then treat each group of rows as one unit."""
    encoding: str = setting("data.encoding", ReadOptions.encoding)
    """The encoding of other systems' tables."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric in get_args(Metric):
            reason, fix = (
                f'with `metric="{self.metric}"`',
                'Set `metric="recall"`, precision or f1.',
            )
            refuse_non_default(self, ["label"], reason, fix)
        elif self.label is None:
            raise InputError(
                f'`metric="{self.metric}"` is a score of one label. Add `label=NAME`, or use '
                "accuracy, macro_f1 or micro_f1."
            )


@dataclass(frozen=True)
class AuditSettings(CheckedSettings):
    input: Paths = setting("input", None)
    """Unlabelled texts. The audit chooses which to label next, and tests them for drift."""
    similarity: _Similarity = setting("audit.similarity", NEAR_COPY_SIMILARITY)
    """The share of words and bigrams that near-copies have in common, from 0.5 to 1."""
    to_label: Count = setting("audit.to_label", 1000, needs="input")
    """The most rows that to_label.csv may have."""
    significance: _Significance = setting("audit.significance", 0.05, needs="input")
    """The significance level of the test for drift."""
