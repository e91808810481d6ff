"""The settings of scoring, comparing and auditing, and of a run apart from its fit."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from textclf_torch._core.validation import Count, NonNegative, Size
from textclf_torch.errors import InputError
from textclf_torch.settings.declaration import CheckedSettings, PathName, Paths, setting
from textclf_torch.settings.fit import Metric
from textclf_torch.settings.reading import Column, ReadOptions

Resamples = Annotated[int, Meta(ge=0, le=10**6, description="a whole number from 0 to 1,000,000")]
Confidence = Annotated[float, Meta(gt=0, lt=1, description="a fraction such as 0.95")]
_Significance = Annotated[float, Meta(gt=0, lt=1, description="between 0 and 1, such as 0.05")]
Beta = Annotated[float, Meta(gt=0, lt=1e6, description="a positive number, such as 2")]
_Folds = Annotated[int, Meta(ge=2, description="a whole number, 2 or more")]
_Seconds = Annotated[float, Meta(gt=0, lt=1e9, description="a number above 0")]
_Similarity = Annotated[float, Meta(ge=0.5, le=1, description="from 0.5 to 1")]
_AUDIT = ("audit",)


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
    metric: Metric = setting("metric", "accuracy")
    """The score to test. McNemar's test decides accuracy, and a permutation test decides F1."""
    correction: Literal["holm", "bonferroni", "none"] = setting("correction", "holm")
    """How to correct the p-values for the number of pairs, over all test sets."""
    alpha: _Significance = setting("alpha", 0.05)
    """The significance level."""
    label_separator: str | None = setting("data.label_separator", None, verbatim=True)
    """The text between several labels in a cell of another system's table."""
    group: Column = setting("data.group", None)
    """A column of other systems' tables. The tests then treat each group of rows as one unit."""
    encoding: str = setting("data.encoding", ReadOptions.encoding)
    """The encoding of other systems' tables."""


@dataclass(frozen=True)
class AuditSettings(CheckedSettings):
    input: Paths = setting("input", None)
    """Unlabelled texts. The audit chooses which to label next, and tests them for drift."""
    similarity: _Similarity = setting("audit.similarity", 0.8)
    """The share of words and bigrams that near-duplicates have in common, from 0.5 to 1."""
    to_label: Count = setting("audit.to_label", 1000, needs="input")
    """The most rows that to_label.csv may have."""
    significance: _Significance = setting("audit.significance", 0.05, needs="input")
    """The significance level of the test for drift."""


def required(value: Any, name: str, example: str) -> Any:
    if value is None:
        raise InputError(f"`{name}` is missing. Add `{name}={example}`.")
    return value
