"""The results of `evaluate` and `compare`."""

import json
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from textclf_torch._core.formatting import count_of, listing, shorten
from textclf_torch._core.result_table import ResultTable
from textclf_torch.evaluation.comparing.data_sets import DataSetTable
from textclf_torch.evaluation.coverage import Coverage
from textclf_torch.evaluation.formatting import (
    interval_text,
    metric_title,
    score_title,
    slice_title,
)
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.evaluation.probabilities import ProbabilityScores
from textclf_torch.evaluation.rejection import RejectionScores
from textclf_torch.evaluation.scores import METRICS

_MAX_DENSE_LABELS = 1_000
_AREAS = ("pr_auc", "roc_auc", "micro_pr_auc", "micro_roc_auc")


@dataclass(frozen=True)
class ClassScores:
    """One label's scores. Precision and recall have Wilson intervals, F scores bootstrap ones."""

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
    """The scores of the rows that share a value of a column.

    `precision` and `recall` are those of a binary task's positive class. `metric` is the tested
    score that is most clearly lower, and `others` is the other rows' value of it. `p_value` is
    corrected for the number of tests.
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


class Baseline(NamedTuple):
    """The scores of giving every row the test set's most frequent label, or set of labels."""

    label: str
    accuracy: float
    micro_f1: float
    macro_f1: float


class Confusion(NamedTuple):
    label: str
    predicted: str
    rows: int


@dataclass(frozen=True, eq=False)
class Evaluation(ResultTable):
    """The scores on one test set. As a table, it has a row for each label.

    `confusion[i, j]` counts the rows where label i was missed and label j wrongly predicted. Its
    diagonal counts the hits. With one label per row, that is the usual confusion matrix.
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
    def slice_metric(self) -> str:
        """The score in which each slice is tested against the other rows."""
        return "micro_f1" if self.multilabel else "accuracy"

    @property
    def weak_slices(self) -> list[SliceScores]:
        """The slices that are significantly worse than the other rows, the clearest first."""
        return sorted((one for one in self.slices if one.worse), key=lambda one: one.p_value)

    @property
    def slice_statement(self) -> str:
        keys = dict.fromkeys([self.slice_metric, *(one.metric for one in self.slices)])
        n_weak, score = len(self.weak_slices), " or ".join(map(score_title, keys))
        return (
            f"{n_weak or 'None'} of {count_of(len(self.slices), 'slice')} "
            f"{'have' if n_weak > 1 else 'has'} significantly lower {score} "
            f"than the other rows, at {1 - self.bootstrap.confidence:.3g} with Holm's correction."
        )

    @property
    def abstentions(self) -> list[Coverage]:
        """The levels of `min_confidence` that answer some rows, but fewer than the level before."""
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
        """Return the "test" object of metrics.json. An undefined score is None, never NaN."""
        keys, areas = (*_AREAS, "log_loss", "calibration_error"), self.probabilities
        content = {
            "rows": self.rows,
            "groups": self.groups,
            "task": self.task,
            "positive": self.positive,
            **self.scores,
            "beta": self.beta,
            **{key: getattr(areas, key, None) for key in keys},
            "areas_binned": bool(areas and areas.binned),
            "coverage": [one._asdict() for one in areas.coverage] if areas else [],
            "answered": areas.answered._asdict() if areas and areas.answered else None,
            **({"out_of_scope": self.out_of_scope._asdict()} if self.out_of_scope else {}),
            "majority_baseline": self.baseline._asdict(),
            "intervals": self.intervals,
            "bootstrap": asdict(self.bootstrap),
            "notes": [self.macro_statement, *self.notes],
            "labels": self.names,
            "macro_labels": [one.name for one in self.covered],
            "per_class": {one.pop("name"): one for one in map(dict, map(vars, self.per_class))},
            "slices": [vars(one) for one in self.slices],
            "most_confused": [pair._asdict() for pair in self.most_confused(20)],
        }
        return dict(json.loads(json.dumps(content)), confusion_matrix=self._confusion_matrix())

    def records(self) -> list[dict[str, Any]]:
        """Return each label's counts and scores, and intervals as `f1_low`, `f1_high` and so on."""
        return [_record(one, one.intervals) for one in self.per_class]

    def _footnotes(self) -> list[str]:
        ends = {key: interval_text(self.intervals.get(key)) for key in METRICS}
        lines = [f"{score_title(key)} {self.scores[key]:.3f} {ends[key]}" for key in METRICS]
        return [*lines, self.macro_statement, *self.notes]

    def _confusion_matrix(self) -> list[Any] | None:
        """Return scikit-learn's layout: gold by predicted, or [[tn, fp], [fn, tp]] per label."""
        if self.multilabel:
            rows = [(c.predicted - c.hits, c.support - c.hits, c.hits) for c in self.per_class]
            return [[[self.rows - fp - fn - tp, fp], [fn, tp]] for fp, fn, tp in rows]
        small = len(self.per_class) <= _MAX_DENSE_LABELS
        return self.confusion.toarray().tolist() if small else None


@dataclass(frozen=True)
class SystemScores:
    name: str
    test_set: int
    rows: int
    multilabel: bool
    scores: dict[str, float]
    intervals: dict[str, Interval]
    groups: int | None = None


@dataclass(frozen=True)
class Difference:
    """System a's score minus system b's, with its paired bootstrap interval and p-value."""

    value: float
    interval: Interval | None
    p: float | None


@dataclass(frozen=True)
class Pair:
    """Two systems on one test set. `difference` and its tests use the chosen metric.

    McNemar's test needs independent rows, so with groups its figures are None.
    """

    a: str
    b: str
    test_set: int
    rows: int
    both_right: int
    only_a_right: int
    only_b_right: int
    both_wrong: int
    differing_rows: int
    score_a: float
    score_b: float
    difference: float
    interval: Interval | None
    differences: dict[str, Difference]
    mcnemar_p: float | None
    mcnemar_chi2: float | None
    mcnemar_chi2_p: float | None
    bootstrap_p: float | None
    permutation_p: float
    mcnemar_p_adjusted: float | None = None
    mcnemar_chi2_p_adjusted: float | None = None
    bootstrap_p_adjusted: float | None = None
    permutation_p_adjusted: float = 1.0
    significant: bool = False
    better: str | None = None
    verdict: str = ""


class LabelChange(NamedTuple):
    """A label's test rows, and its F1 under the baseline and under the other system."""

    label: str
    support: int
    before: float
    after: float


class ChangedRow(NamedTuple):
    """A fixed or broken row. `row` indexes the baseline's rows, and an unknown `text` is empty."""

    row: int
    label: Any
    before: Any
    after: Any
    text: str


@dataclass(frozen=True)
class Changes:
    """What changed from `baseline` to `system`. `labels` has the largest gain in F1 first."""

    baseline: str
    system: str
    test_set: int
    labels: list[LabelChange]
    fixed: list[ChangedRow]
    broken: list[ChangedRow]

    @property
    def gained(self) -> list[LabelChange]:
        return [one for one in self.labels if one.after > one.before]

    @property
    def lost(self) -> list[LabelChange]:
        return [one for one in reversed(self.labels) if one.after < one.before]

    def to_dict(self) -> dict[str, Any]:
        rows = {key: [one.row for one in getattr(self, key)] for key in ("fixed", "broken")}
        return vars(self) | {"labels": [one._asdict() for one in self.labels]} | rows


@dataclass(frozen=True, kw_only=True)
class Regression:
    """A score in which `system` is significantly worse than `baseline`.

    `scope` is "overall", "label" or "slice". `label` is set if the score is one label's, and
    `column` and `value` name a slice. `p_value` is corrected for all the gate's tests.
    """

    system: str
    baseline: str
    test_set: int
    scope: str
    column: str | None = None
    value: str | None = None
    metric: str
    label: str | None
    rows: int
    before: float
    after: float
    p_value: float = 1.0

    @property
    def place(self) -> str:
        if self.column is not None:
            return f"slice {slice_title(self.column, self.value or '')}"
        return f'label "{shorten(self.label or "")}"' if self.scope == "label" else "all rows"

    @property
    def score_name(self) -> str:
        return metric_title(self.metric, None if self.scope == "label" else self.label)


@dataclass(frozen=True)
class Gate:
    """The result of `fail_if_worse`: the tests, their slices and scores, and what was worse."""

    failed: bool
    tests: int
    columns: list[str]
    regressions: list[Regression]
    scores: list[str]


@dataclass(frozen=True)
class Comparison(ResultTable):
    """The tests of all pairs. As a table, it has a row for each pair.

    `changes` compares each system with the first listed system that has the same test set.
    `gate` is None without `fail_if_worse`, and `data_sets` is None if there is one test set.
    """

    metric: str
    test: str
    correction: str
    alpha: float
    bootstrap: Bootstrap
    systems: list[SystemScores]
    pairs: list[Pair]
    unpaired: list[str]
    notes: list[str]
    changes: list[Changes] = field(default_factory=list, repr=False)
    label: str | None = None
    gate: Gate | None = None
    data_sets: DataSetTable | None = None

    @property
    def title(self) -> str:
        """The name of the score that was tested."""
        return metric_title(self.metric, self.label)

    @property
    def gate_statement(self) -> str:
        if self.gate is None:
            return ""
        verdict = "A later system is" if self.gate.failed else "No later system is"
        verdict += " significantly worse than the first."
        if not self.gate.tests:
            return f"{verdict} They differ on too few rows for any test."
        columns = listing(list(map(shorten, self.gate.columns)), 10)
        slices = f" and the slices of {columns}, and each label's F1"
        if not self.gate.columns:
            slices = ", and each label's F1, since no system has slices"
        level = f"{count_of(self.gate.tests, 'one-sided test')} at {self.alpha:g}"
        if self.correction != "none":
            level += f" with {self.correction.title()}'s correction"
        scores = " and ".join(self.gate.scores)
        return f"{verdict} The gate tests {scores} on all rows{slices} ({level})."

    @property
    def test_sets(self) -> list[list[SystemScores]]:
        """The systems of each test set, best first."""
        ranked = sorted(self.systems, key=lambda one: -one.scores[self.metric])
        numbers = sorted({one.test_set for one in ranked})
        return [[one for one in ranked if one.test_set == number] for number in numbers]

    def to_dict(self) -> dict[str, Any]:
        """Return the content of comparison.json."""
        changes = {"changes": [one.to_dict() for one in self.changes]}
        return dict(json.loads(json.dumps(asdict(replace(self, changes=[])) | changes)))

    def records(self) -> list[dict[str, Any]]:
        """Return each pair's counts and tests, with `difference_low` and `difference_high`."""
        return [_record(pair, {"difference": pair.interval}) for pair in self.pairs]

    def _footnotes(self) -> list[str]:
        return [*filter(None, [self.gate_statement]), *self.notes]


def _record(row: Any, intervals: dict[str, Any]) -> dict[str, Any]:
    nested = ("interval", "intervals", "differences")
    ends = {f"{k}_{e}": getattr(v, e) for k, v in intervals.items() if v for e in Interval._fields}
    return {key: value for key, value in vars(row).items() if key not in nested} | ends
