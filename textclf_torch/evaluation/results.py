"""`Evaluation`, the result of `evaluate`, and the records that it is made of."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from textclf_torch._core.formatting import ResultTable, count_of
from textclf_torch.evaluation.coverage import Coverage
from textclf_torch.evaluation.formatting import (
    interval_text,
    score_title,
    slice_title,
)
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.evaluation.probabilities import ProbabilityScores, RejectionScores
from textclf_torch.evaluation.scores import METRICS

# With more labels than this, metrics.json has no confusion matrix.
_MAX_DENSE_LABELS = 1_000
_PROBABILITY_SCORES = (
    "pr_auc",
    "roc_auc",
    "micro_pr_auc",
    "micro_roc_auc",
    "log_loss",
    "calibration_error",
)


@dataclass(frozen=True)
class ClassScores:
    """One label's counts and scores on a test set.

    `support` counts the rows where the label is true, `predicted` those where it was predicted, and
    `hits` the true positives. `intervals` has the intervals of precision and recall and, unless the
    bootstrap is off, of the F scores.
    """

    name: str
    support: int
    predicted: int
    hits: int
    precision: float
    recall: float
    f1: float
    fbeta: float
    pr_auc: float | None
    roc_auc: float | None
    intervals: dict[str, Interval]


@dataclass(frozen=True, kw_only=True)
class SliceScores:
    """The scores of a slice: the test rows that have the same `value` in a `column`.

    Each slice is tested for scoring lower than the rest of the test set. `metric` is the score that
    was tested: accuracy, or micro F1 if multilabel. If a binary model was tuned for precision or
    recall, that is tested too, and `metric` is whichever has the smaller p-value. `others` is the
    `metric` of the rows outside the slice. `p_value` is corrected for multiple comparisons, and
    `worse` says whether it is significant. `precision` and `recall` are those of a binary task's
    positive class.
    """

    column: str
    value: str
    rows: int
    accuracy: float
    macro_f1: float
    micro_f1: float
    precision: float | None = None
    recall: float | None = None
    intervals: dict[str, Interval]
    metric: str
    others: float | None
    p_value: float
    worse: bool

    @property
    def title(self) -> str:
        return slice_title(self.column, self.value)


class LevelScores(NamedTuple):
    """The test scores of one level of labels, such as the topics above the subtopics.

    `accuracy` is the share of all rows whose answer is right down to this level. `answered` is the
    share whose answer goes this deep, which is 1 unless the model abstains.
    """

    accuracy: float
    interval: Interval
    answered: float


class Baseline(NamedTuple):
    """The scores of giving every row the test set's most frequent label, or set of labels."""

    label: str
    accuracy: float
    micro_f1: float
    macro_f1: float


class Confusion(NamedTuple):
    """How many rows with the true `label` were wrongly given the `predicted` label."""

    label: str
    predicted: str
    rows: int


@dataclass(frozen=True, eq=False)
class Evaluation(ResultTable):
    """A model's scores on one test set. `to_frame` gives a table with a row for each label.

    `confusion[i, j]` counts the rows where label i was missed and label j wrongly predicted. Its
    diagonal counts the true positives. For single-label data, that is the usual confusion matrix.
    `groups` is the number of groups that the intervals resampled, or None if they resampled rows.
    """

    rows: int
    multilabel: bool
    positive: str | None
    beta: float
    bootstrap: Bootstrap
    scores: dict[str, float]
    intervals: dict[str, Interval]
    baseline: Baseline
    per_class: list[ClassScores]
    confusion: sparse.csr_array
    probabilities: ProbabilityScores | None
    notes: list[str]
    groups: int | None = None
    out_of_scope: RejectionScores | None = None
    slices: list[SliceScores] = field(default_factory=list)
    levels: dict[str, LevelScores] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [label.name for label in self.per_class]

    @property
    def task(self) -> str:
        if self.multilabel:
            return "multilabel"
        return "multiclass" if self.positive is None else "binary"

    @property
    def covered(self) -> list[ClassScores]:
        """The labels that macro averages include: those that are true or predicted in some row."""
        return [label for label in self.per_class if label.support or label.predicted]

    @property
    def macro_statement(self) -> str:
        covered, total = len(self.covered), len(self.per_class)
        if covered == total:
            return f"Macro averages cover {'both' if total == 2 else f'all {total:,}'} labels."
        return (
            f"Macro averages cover the {covered:,} of {total:,} labels "
            "that occur in the test labels or the predictions."
        )

    @property
    def slice_metric(self) -> str:
        """The score that each slice is compared on: "micro_f1" if multilabel, else "accuracy"."""
        return "micro_f1" if self.multilabel else "accuracy"

    @property
    def weak_slices(self) -> list[SliceScores]:
        """The slices that score significantly below the other rows, smallest p-value first."""
        return sorted(
            (scores for scores in self.slices if scores.worse), key=lambda scores: scores.p_value
        )

    @property
    def slice_statement(self) -> str:
        keys = dict.fromkeys([self.slice_metric, *(scores.metric for scores in self.slices)])
        n_weak = len(self.weak_slices)
        score = " or ".join(map(score_title, keys))
        return (
            f"{n_weak or 'None'} of {count_of(len(self.slices), 'slice')} "
            f"{'have' if n_weak > 1 else 'has'} significantly lower {score} "
            f"than the other rows (significance level {1 - self.bootstrap.confidence:.3g}, with "
            "Holm's correction)."
        )

    @property
    def abstentions(self) -> list[Coverage]:
        """The coverage at each `min_confidence` that answers fewer rows than the next lower one.

        The lowest level is left out, and so is any level that answers no rows.
        """
        levels = self.probabilities.coverage if self.probabilities else []
        return [level for previous, level in pairwise(levels) if 0 < level.rows < previous.rows]

    def most_confused(self, limit: int) -> list[Confusion]:
        """Return the `limit` most frequent pairs of a true label and a wrong prediction."""
        cells, names = self.confusion.tocoo(), self.names
        wrong = np.flatnonzero((cells.row != cells.col) & (cells.data > 0))
        order = wrong[np.lexsort((cells.col[wrong], cells.row[wrong], -cells.data[wrong]))]
        return [
            Confusion(names[cells.row[i]], names[cells.col[i]], int(cells.data[i]))
            for i in order[:limit]
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the "test" object of metrics.json. An undefined score is None, never NaN."""
        areas = self.probabilities
        per_class = {label.name: dict(vars(label)) for label in self.per_class}
        for scores in per_class.values():
            del scores["name"]
        content = {
            "rows": self.rows,
            "groups": self.groups,
            "task": self.task,
            "positive": self.positive,
            **self.scores,
            "beta": self.beta,
            **{key: getattr(areas, key, None) for key in _PROBABILITY_SCORES},
            "areas_binned": bool(areas and areas.binned),
            "coverage": [entry._asdict() for entry in areas.coverage] if areas else [],
            "answered": areas.answered._asdict() if areas and areas.answered else None,
            **({"out_of_scope": self.out_of_scope._asdict()} if self.out_of_scope else {}),
            "majority_baseline": self.baseline._asdict(),
            "intervals": self.intervals,
            "bootstrap": asdict(self.bootstrap),
            "notes": [self.macro_statement, *self.notes],
            "labels": self.names,
            "macro_labels": [label.name for label in self.covered],
            "per_class": per_class,
            "slices": [vars(scores) for scores in self.slices],
            "most_confused": [pair._asdict() for pair in self.most_confused(20)],
        }
        if self.levels:
            content["levels"] = {name: scores._asdict() for name, scores in self.levels.items()}
        return dict(json.loads(json.dumps(content)), confusion_matrix=self._confusion_matrix())

    def records(self) -> list[dict[str, Any]]:
        """Return each label's counts and scores, and intervals as `f1_low`, `f1_high` and so on."""
        return [table_row(label, label.intervals) for label in self.per_class]

    def _footnotes(self) -> list[str]:
        ends = {key: interval_text(self.intervals.get(key)) for key in METRICS}
        lines = [f"{score_title(key)} {self.scores[key]:.3f} {ends[key]}" for key in METRICS]
        return [*lines, self.macro_statement, *self.notes]

    def _confusion_matrix(self) -> list[Any] | None:
        """Return scikit-learn's confusion matrix, or a 2 x 2 table per label if multilabel."""
        if self.multilabel:
            rows = [
                (label.predicted - label.hits, label.support - label.hits, label.hits)
                for label in self.per_class
            ]
            return [[[self.rows - fp - fn - tp, fp], [fn, tp]] for fp, fn, tp in rows]
        small = len(self.per_class) <= _MAX_DENSE_LABELS
        return self.confusion.toarray().tolist() if small else None


def table_row(record: Any, intervals: Mapping[str, Interval | None]) -> dict[str, Any]:
    """Return a dataclass's fields as a flat dict, with each interval as KEY_low and KEY_high."""
    nested = ("interval", "interval_adjusted", "intervals", "differences")
    row = {key: value for key, value in vars(record).items() if key not in nested}
    for key, interval in intervals.items():
        if interval is not None:
            row[f"{key}_low"], row[f"{key}_high"] = interval
    return row
