"""`Comparison`, the result of `compare`, and the records that it is made of."""

import json
import statistics
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from textclf_torch._core.formatting import ResultTable, count_of, listing, shorten
from textclf_torch.evaluation.formatting import (
    metric_title,
    slice_title,
)
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.evaluation.results import table_row

# A notebook shows this many verdicts above a comparison's table.
_MAX_HEADLINES = 10


@dataclass(frozen=True)
class SystemScores:
    """One system's scores and intervals. `test_set` is the number of its test set, from 1.

    `groups` is the number of groups that were resampled, or None if single rows were. For a mean
    over seeds, a row that was tested under three seeds counts three times in `rows`, but only once
    in `groups`.
    """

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
    """The comparison of systems `a` and `b` on one test set.

    `difference` is a's score minus b's in the chosen metric, and `differences` has every metric.
    The `_adjusted` p-values are corrected for the number of pairs, and `permutation_p_adjusted`
    decides `significant`. `interval_adjusted` is corrected too, and excludes 0 exactly if the
    difference is significant. McNemar's test needs independent rows, so its fields are None for
    grouped rows and for means over seeds.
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
    interval_adjusted: Interval | None = None
    mcnemar_p_adjusted: float | None = None
    mcnemar_chi2_p_adjusted: float | None = None
    bootstrap_p_adjusted: float | None = None
    permutation_p_adjusted: float = 1.0
    significant: bool = False
    better: str | None = None
    verdict: str = ""

    @property
    def lead(self) -> "Lead":
        """The difference as the higher score minus the lower, so that it is never negative."""
        interval = self.interval_adjusted
        if self.difference > 0:
            return Lead(self.a, self.b, self.difference, interval)
        flipped = Interval(0 - interval.high, 0 - interval.low) if interval else None
        return Lead(self.b, self.a, abs(self.difference), flipped)


class Lead(NamedTuple):
    """How far the system `ahead` scores above the one `behind`, with the corrected interval."""

    ahead: str
    behind: str
    gain: float
    interval: Interval | None


class LabelChange(NamedTuple):
    """A label's number of test rows, and its F1 under the baseline and under the other system."""

    label: str
    support: int
    before: float
    after: float


class ChangedRow(NamedTuple):
    """A test row that exactly one of two systems got right.

    `label` is the true label, `before` the baseline's prediction and `after` the other system's.
    `row` is the index among the baseline's rows, and `text` is empty if the text is not known.
    """

    row: int
    label: Any
    before: Any
    after: Any
    text: str


@dataclass(frozen=True)
class Changes:
    """What changed from the `baseline` system to another `system` on the same test set.

    `labels` lists the labels whose F1 changed, largest gain first. `fixed` lists the rows that only
    `system` gets right, and `broken` those that only the baseline gets right.
    """

    baseline: str
    system: str
    test_set: int
    labels: list[LabelChange]
    fixed: list[ChangedRow]
    broken: list[ChangedRow]

    @property
    def gained(self) -> list[LabelChange]:
        return [change for change in self.labels if change.after > change.before]

    @property
    def lost(self) -> list[LabelChange]:
        return [change for change in reversed(self.labels) if change.after < change.before]

    def to_dict(self) -> dict[str, Any]:
        """Return the changes for comparison.json, where `fixed` and `broken` are row indices."""
        return vars(self) | {
            "labels": [change._asdict() for change in self.labels],
            "fixed": [changed.row for changed in self.fixed],
            "broken": [changed.row for changed in self.broken],
        }


@dataclass(frozen=True, kw_only=True)
class Regression:
    """A score in which `system` is significantly worse than `baseline`, found by `fail_if_worse`.

    `scope` is "overall", "label" or "slice". `label` is set if the score is that of one label, and
    `column` and `value` name a slice. `before` is the baseline's score, and `after` is the
    system's. `p_value` is corrected for the number of tests that the gate ran.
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
    """The result of the release gate (`fail_if_worse`), which fails if it finds a regression.

    `tests` is the number of tests that were run, `columns` names the columns whose slices were
    tested, and `scores` has the titles of the scores that were tested on all rows.
    """

    failed: bool
    tests: int
    columns: list[str]
    regressions: list[Regression]
    scores: list[str]


@dataclass(frozen=True)
class DataSetTable:
    """A table of scores with a row for each system, best first, and a column for each data set.

    `scores[i][j]` is None if system i was not run on data set j. `worse[i][j]` says whether system
    i is significantly worse than some other system on data set j, and is None if it was not tested.
    """

    systems: list[str]
    data_sets: list[str]
    scores: list[list[float | None]]
    worse: list[list[bool | None]]
    verdict: str
    caption: str

    @property
    def header(self) -> list[str]:
        return ["system", *self.data_sets, "mean", "sets with ↓"]

    @property
    def rows(self) -> list[list[str]]:
        marks = {True: "↓ ", False: "", None: "‡ "}
        rows = []
        for name, scores, worse in zip(self.systems, self.scores, self.worse, strict=True):
            pairs = zip(scores, worse, strict=True)
            cells = ["" if score is None else f"{marks[flag]}{score:.3f}" for score, flag in pairs]
            known = [score for score in scores if score is not None]
            mean = f"{statistics.fmean(known):.3f}" if known == scores else ""
            count = f"{worse.count(True)} of {len(worse) - worse.count(None)}"
            rows.append([name, *cells, mean, count])
        return rows


@dataclass(frozen=True)
class Comparison(ResultTable):
    """The paired tests of several systems. `to_frame` gives a table with a row for each pair.

    `unpaired` names the systems that share their test set with no other. `changes` compares each
    system with the first listed system that has the same test set. `gate` is None without
    `fail_if_worse`, and `data_sets` is None if there is only one test set.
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
    def lead_statement(self) -> str:
        """Explain how to read the gains and their intervals."""
        text = "A point is 0.01 of the score."
        if self.bootstrap.resamples:
            text += (
                f" A gain is significant, meaning unlikely to be chance, if its "
                f"{100 * (1 - self.alpha):g}% interval is wholly above 0."
            )
            if self.correction != "none" and len(self.pairs) > 1:
                text += (
                    f" Testing {len(self.pairs):,} pairs makes a chance result more likely, so the "
                    "intervals and p-values are corrected for the number of pairs."
                )
        return text

    @property
    def gate_statement(self) -> str:
        if self.gate is None:
            return ""
        verdict = "A later system is" if self.gate.failed else "No later system is"
        verdict += " significantly worse than the first."
        if not self.gate.tests:
            return f"{verdict} The systems differ on too few rows for any test."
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
        ranked = sorted(self.systems, key=lambda system: -system.scores[self.metric])
        numbers = sorted({system.test_set for system in ranked})
        return [[system for system in ranked if system.test_set == number] for number in numbers]

    def to_dict(self) -> dict[str, Any]:
        """Return the content of comparison.json."""
        changes = {"changes": [change.to_dict() for change in self.changes]}
        return dict(json.loads(json.dumps(asdict(replace(self, changes=[])) | changes)))

    def records(self) -> list[dict[str, Any]]:
        """Return each pair's counts and tests, with `difference_low` and `difference_high`."""
        return [table_row(pair, {"difference": pair.interval}) for pair in self.pairs]

    def _headlines(self) -> list[str]:
        return [pair.verdict for pair in self.pairs[:_MAX_HEADLINES]]

    def _footnotes(self) -> list[str]:
        return [*filter(None, [self.gate_statement]), *self.notes]
