"""The content of a run's report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.intervals import Interval

WORDS = "the words"


class Mistake(NamedTuple):
    """A wrong prediction. A span is (start, end, contribution) in `text`, and spans may overlap.

    A positive contribution favours the prediction, and a negative one opposes it. For a multilabel
    row, `about` names the label that the confidence and the spans refer to. `causes` splits
    the score into the words, each column, the bias and so on, with the largest first. `place` is
    the row's place in its file, in words.
    """

    text: str
    label: str | Sequence[str]
    predicted: str | Sequence[str]
    confidence: float
    spans: Sequence[tuple[int, int, float]] = ()
    about: str | None = None
    causes: Sequence[tuple[str, float]] = ()
    place: str | None = None

    @property
    def words_decided(self) -> bool:
        return not self.causes or self.causes[0][0] == WORDS


class TargetScore(NamedTuple):
    """A test score that the user set a target for. `verdict` completes "The target is ..."."""

    title: str
    score: float
    interval: Interval | None
    target: float
    met: bool
    verdict: str


class OperatingPoint(NamedTuple):
    """The test scores at a threshold, which is None if each label has its own.

    `flagged` is the share of rows that get the label. If there are none, `precision` is None.
    """

    threshold: float | None
    precision: float | None
    recall: float
    flagged: float


class Thresholds(NamedTuple):
    """The model's `own` threshold and some `others`, with a curve of (recall, precision) points.

    With no `label`, all labels are pooled. The scores are from before the model `abstains`.
    """

    label: str | None
    own: OperatingPoint | None
    others: Sequence[OperatingPoint]
    curve: Sequence[tuple[float, float]]
    abstains: bool = False

    @property
    def rows(self) -> list[OperatingPoint]:
        points = [*([self.own] if self.own else []), *self.others]
        return sorted(points, key=lambda one: one.threshold or 0)


class ClassShare(NamedTuple):
    """The share of some unlabelled texts that a model gives one label, and a few of those texts."""

    label: str
    share: float
    examples: Sequence[str]


@dataclass(frozen=True)
class RunReport:
    """The content of `write_run_report`'s page. An empty section is left out.

    Parameters
    ----------
    title, facts, notes
        The heading, the named values under it, and warnings.
    evaluation, mistakes
        The result of `evaluate`, and wrong predictions to show.
    train_counts, top_terms
        Each label's number of training rows, and each label's (term, weight) pairs.
    curves
        The (step, value) points of each named learning curve.
    folds, search
        A row of named values for each cross-validation fold, and for each candidate tried.
    shares
        For a model with no score, each label's share of the unlabelled texts.
    targets, thresholds
        The scores that the page leads with, and what other thresholds would give.

    Examples
    --------
    >>> report = RunReport(title="Spam filter", train_counts={"ham": 90, "spam": 10})
    """

    title: str = "Text classifier"
    facts: Mapping[str, Any] = field(default_factory=dict)
    evaluation: Evaluation | None = None
    train_counts: Mapping[str, int] = field(default_factory=dict)
    curves: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)
    folds: Sequence[Mapping[str, Any]] = ()
    top_terms: Mapping[str, Sequence[tuple[str, float]]] = field(default_factory=dict)
    mistakes: Sequence[Mistake] = ()
    notes: Sequence[str] = ()
    search: Sequence[Mapping[str, Any]] = ()
    shares: Sequence[ClassShare] = ()
    targets: Sequence[TargetScore] = ()
    thresholds: Thresholds | None = None
