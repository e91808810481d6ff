"""What an evaluation finds."""

from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from textclf_torch.evaluation.coverage import Coverage
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.evaluation.probabilities import ProbabilityScores

_MAX_DENSE_LABELS = 1_000
_PROBABILITY_KEYS = (
    "pr_auc",
    "roc_auc",
    "micro_pr_auc",
    "micro_roc_auc",
    "log_loss",
    "calibration_error",
)


@dataclass(frozen=True)
class ClassScores:
    """One label. Precision and recall have Wilson intervals, the F scores bootstrap ones."""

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


class Baseline(NamedTuple):
    """The scores of giving every row the test set's most frequent label."""

    label: str
    accuracy: float
    micro_f1: float
    macro_f1: float


class Confusion(NamedTuple):
    label: str
    predicted: str
    rows: int


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The scores on one test set. For multilabel, accuracy is the share of exact matches.

    `confusion[i, j]` counts the rows where label i was missed and label j wrongly predicted, and
    its diagonal the hits. With one label a row, that is the usual confusion matrix.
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

    @property
    def names(self) -> list[str]:
        return [one.name for one in self.per_class]

    @property
    def task(self) -> str:
        if self.multilabel:
            return "multilabel"
        return "multiclass" if self.positive is None else "binary"

    @property
    def covered(self) -> list[ClassScores]:
        """The labels of the macro averages: those in the test labels or the predictions."""
        return [one for one in self.per_class if one.support or one.predicted]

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
    def abstentions(self) -> list[Coverage]:
        """The levels of coverage worth showing: each answers some rows, and fewer than the last."""
        levels = self.probabilities.coverage if self.probabilities else []
        return [one for last, one in pairwise(levels) if 0 < one.rows < last.rows]

    def most_confused(self, limit: int) -> list[Confusion]:
        cells, names = self.confusion.tocoo(), self.names
        wrong = np.flatnonzero((cells.row != cells.col) & (cells.data > 0))
        order = wrong[np.lexsort((cells.col[wrong], cells.row[wrong], -cells.data[wrong]))]
        return [
            Confusion(names[cells.row[i]], names[cells.col[i]], int(cells.data[i]))
            for i in order[:limit]
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the "test" object of metrics.json. What is undefined is None, never NaN."""
        return {
            "rows": self.rows,
            "task": self.task,
            "positive": self.positive,
            **self.scores,
            "beta": self.beta,
            **{key: getattr(self.probabilities, key, None) for key in _PROBABILITY_KEYS},
            "areas_binned": bool(self.probabilities and self.probabilities.binned),
            "coverage": [
                one._asdict() | {"interval": list(one.interval)}
                for one in (self.probabilities.coverage if self.probabilities else ())
            ],
            "majority_baseline": self.baseline._asdict(),
            "intervals": _as_lists(self.intervals),
            "bootstrap": asdict(self.bootstrap),
            "notes": [self.macro_statement, *self.notes],
            "labels": self.names,
            "macro_labels": [one.name for one in self.covered],
            "per_class": {
                one.name: {key: value for key, value in vars(one).items() if key != "name"}
                | {"intervals": _as_lists(one.intervals)}
                for one in self.per_class
            },
            "most_confused": [pair._asdict() for pair in self.most_confused(20)],
            "confusion_matrix": self._confusion_matrix(),
        }

    def _confusion_matrix(self) -> list[Any] | None:
        """Return scikit-learn's layout: gold by predicted, or [[tn, fp], [fn, tp]] per label."""
        if self.multilabel:
            return [
                [
                    [self.rows - one.predicted - one.support + one.hits, one.predicted - one.hits],
                    [one.support - one.hits, one.hits],
                ]
                for one in self.per_class
            ]
        small = len(self.per_class) <= _MAX_DENSE_LABELS
        return self.confusion.toarray().tolist() if small else None


def _as_lists(intervals: dict[str, Interval]) -> dict[str, list[float]]:
    return {name: list(interval) for name, interval in intervals.items()}
