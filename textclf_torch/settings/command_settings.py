"""The settings of cross-validation, checkpoints, sweeps, scoring, compare, audit and update."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from textclf_torch._core.limits import NEAR_COPY_SIMILARITY
from textclf_torch._core.validation import Count, NonNegative, Size, refuse_non_default
from textclf_torch.errors import InputError
from textclf_torch.settings.data import Column, ReadOptions
from textclf_torch.settings.declaration import CheckedSettings, PathName, Paths, setting
from textclf_torch.settings.fit import Metric, Names

Resamples = Annotated[int, Meta(ge=0, le=10**6, description="a whole number from 0 to 1,000,000")]
Confidence = Annotated[float, Meta(gt=0, lt=1, description="a fraction such as 0.95")]
_Significance = Annotated[float, Meta(gt=0, lt=1, description="between 0 and 1, such as 0.05")]
Beta = Annotated[float, Meta(gt=0, lt=1e6, description="a positive number, such as 2")]
_Folds = Annotated[int, Meta(ge=2, description="a whole number, 2 or more")]
_Seconds = Annotated[float, Meta(gt=0, lt=1e9, description="a number above 0")]
_Similarity = Annotated[float, Meta(ge=0.5, le=1, description="from 0.5 to 1")]
_Overall = Literal[Metric, "quadratic_kappa"]
_Tested = Literal[_Overall, "precision", "recall", "f1"]
_AUDIT = ("audit",)
# Short and long texts are always slices. They are reported as if a column of this name held them.
TEXT_LENGTH = "text length"


def slice_columns(slices: Names) -> dict[str, str]:
    """Return {column: "slices"} for each column that `slices` names.

    File readers take extra columns in this form, so that an error can name the setting that asked
    for a missing column.
    """
    names = [slices] if isinstance(slices, str) else slices or []
    if TEXT_LENGTH in names:
        raise InputError(
            f'`slices` names "{TEXT_LENGTH}", but that name is reserved for the slices of short '
            "and long texts, which are always added. Remove it from the list, or rename the column."
        )
    return dict.fromkeys(names, "slices")


@dataclass(frozen=True)
class FoldSettings(CheckedSettings):
    n_folds: _Folds | None = setting("cv.folds", None)
    """Cross-validate on the training rows with this many folds. An audit uses 5 by default."""
    stratified: bool = setting("cv.stratified", True, needs="n_folds")
    """Stratify the folds, so that every fold has about the same mix of classes."""


@dataclass(frozen=True)
class RecoverySettings(CheckedSettings):
    checkpoint_seconds: NonNegative | None = setting(
        "trainer.checkpoint_seconds", 60.0, unused_by=_AUDIT
    )
    """How many seconds pass between checkpoints. With `checkpoint_seconds=None` there are none."""
    resume: PathName | None = setting("trainer.resume", None, unused_by=_AUDIT)
    """The folder of an interrupted run to continue."""
    timeout_seconds: _Seconds = setting("trainer.timeout_seconds", 1800.0, unused_by=_AUDIT)
    """Under torchrun, how many seconds a rank waits for the other ranks before it fails."""


@dataclass(frozen=True)
class SweepSettings(CheckedSettings):
    sweep_metric: _Overall | None = setting("sweep.metric", None, unused_by=_AUDIT)
    """The held-out score by which a sweep ranks its jobs. By default it is `metric`, except that
    micro F1 replaces accuracy for multilabel data."""
    refit: bool = setting("sweep.refit", True, unused_by=_AUDIT)
    """Train a sweep's winner again with the validation rows, in the sweep's folder best/."""


@dataclass(frozen=True)
class BootstrapSettings(CheckedSettings):
    resamples: Resamples = setting("bootstrap.resamples", 10_000, unused_by=_AUDIT)
    """The number of bootstrap resamples. With 0 there are no bootstrap intervals."""
    confidence: Confidence = setting("bootstrap.confidence", 0.95)
    """The confidence level of every interval."""
    bootstrap_seed: Size = setting("bootstrap.seed", 0, unused_by=_AUDIT)
    """The random seed of the bootstrap and of permutation tests."""

    @property
    def arguments(self) -> dict[str, Any]:
        """These settings as keyword arguments for `evaluate`, `compare` or `Bootstrap`."""
        return {
            "resamples": self.resamples,
            "confidence": self.confidence,
            "seed": self.bootstrap_seed,
        }


@dataclass(frozen=True)
class ScoringSettings(BootstrapSettings):
    beta: Beta = setting("evaluation.beta", 2.0, unused_by=_AUDIT)
    """The beta of the F-beta score, which counts recall beta times as much as precision."""
    slices: Names = setting("evaluation.slices", None, unused_by=_AUDIT)
    """Columns by which to break down the test scores. The rows of each value, called a slice, are
    scored separately. Short and long texts are scored as slices too. With `slices=[]`, they are the
    only slices."""
    top_terms: Size = setting("report.top_terms", 10, unused_by=_AUDIT)
    """How many terms the report lists for each label."""
    mistakes: Size = setting("report.mistakes", 20, unused_by=_AUDIT)
    """How many mistakes the report shows. The most confident come first."""
    tensorboard: bool = setting("report.tensorboard", True, unused_by=_AUDIT)
    """Write the run's tensorboard/ folder."""


@dataclass(frozen=True)
class CompareSettings(CheckedSettings):
    runs: Paths = setting("runs", None)
    """The systems to compare: folders of runs or sweeps, globs, or tables of predictions from any
    other system, with the columns label and predicted."""
    metric: _Tested = setting("metric", "accuracy")
    """The score to test. Accuracy uses McNemar's test, and other scores a permutation test."""
    label: Any = setting("label", None)
    """The label to score, if `metric` is "precision", "recall" or "f1"."""
    fail_if_worse: bool = setting("fail_if_worse", False)
    """Exit with status 3 if a later system is significantly worse than the first, overall or on a
    label or slice. In Python, check the result's gate.failed."""
    average_seeds: bool = setting("average_seeds", False)
    """Treat runs that differ only in their seed or split seed as one system, and compare the
    systems' mean scores."""
    slices: Names = setting("evaluation.slices", None, needs="fail_if_worse")
    """Columns in other systems' tables. `fail_if_worse` also tests the rows of each value of these
    columns separately. A run folder brings the slices that it was scored with."""
    correction: Literal["holm", "bonferroni", "none"] = setting("correction", "holm")
    """The correction for multiple comparisons. It covers the tests of all test sets."""
    alpha: _Significance = setting("alpha", 0.05)
    """The significance level."""
    label_separator: str | None = setting("data.label_separator", None, verbatim=True)
    """The separator between labels, if the cells of another system's table hold several labels."""
    group: Column = setting("data.group", None)
    """A column in other systems' tables, such as an author. Rows with the same value are then
    treated as one unit by the intervals and tests."""
    encoding: str = setting("data.encoding", ReadOptions.encoding)
    """The character encoding of other systems' tables."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric == "quadratic_kappa" and self.fail_if_worse:
            raise InputError(
                '`fail_if_worse` also tests each label and slice, which `metric="quadratic_kappa"` '
                "cannot do. Use another metric for the gate."
            )
        if self.metric in get_args(_Overall):
            reason = f'with `metric="{self.metric}"`'
            fix = 'To test one label, set `metric="recall"`, precision or f1.'
            refuse_non_default(self, ["label"], reason, fix)
        elif self.label is None:
            raise InputError(
                f'`metric="{self.metric}"` is a score of one label. Add `label=NAME`, or use '
                "accuracy, macro_f1 or micro_f1."
            )
        if self.average_seeds and (self.fail_if_worse or self.label is not None):
            raise InputError(
                "`average_seeds` compares overall scores only, so it cannot be combined with "
                "`fail_if_worse` or `label`. For those, compare one run of each system."
            )


@dataclass(frozen=True)
class AuditSettings(CheckedSettings):
    input: Paths = setting("input", None)
    """Unlabelled texts. The audit chooses which of them to label next, and tests whether they
    differ from the training texts (drift)."""
    similarity: _Similarity = setting("audit.similarity", NEAR_COPY_SIMILARITY)
    """Two texts count as near-copies if their words and bigrams have at least this Jaccard
    similarity, from 0.5 to 1."""
    to_label: Count = setting("audit.to_label", 1000, needs="input")
    """The largest number of texts to suggest for labelling, in to_label.csv."""
    significance: _Significance = setting("audit.significance", 0.05, needs="input")
    """The significance level of the test for drift."""


@dataclass(frozen=True)
class UpdateSettings(CheckedSettings):
    run: PathName | None = setting("run", None)
    """The folder of the run to update, which train or update wrote."""
    add: Paths = setting("add", None)
    """Labelled rows to add. A row that matches an old one, by its id or else its text, corrects
    that row's label. Rows with a blank label are skipped."""
    add_encoding: str | None = setting("add_encoding", None, needs="add")
    """The text encoding of `add`. By default it is UTF-8 for a table that textclf_torch wrote, and
    otherwise the training file's encoding."""
    input: Paths = setting("input", None)
    """Unlabelled texts, from which the next ones to label are chosen."""
    to_label: Count = setting("to_label", 200, needs="input")
    """The number of texts to suggest for labelling, in to_label.csv."""
    reuse_choices: bool = setting("reuse_choices", False)
    """With `model="auto"`, fit only the candidate models that the earlier run chose, which is
    faster than searching again."""
