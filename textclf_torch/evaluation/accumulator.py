"""From predictions to an Evaluation, all at once or a batch at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch.errors import InputError
from textclf_torch.evaluation.cells import GROUPS, Cells, as_counts, indicators, outcomes
from textclf_torch.evaluation.columns import ColumnCheck, InferredNames, in_order
from textclf_torch.evaluation.encoding import encode, spellings
from textclf_torch.evaluation.intervals import CONFIDENCE, RESAMPLES, Bootstrap, Interval, wilson
from textclf_torch.evaluation.probabilities import ProbabilityScores, ProbabilityTally
from textclf_torch.evaluation.results import Baseline, ClassScores, Evaluation
from textclf_torch.evaluation.scores import Counts, check_arrays, label_scores, overall_scores
from textclf_torch.evaluation.wording import interval_text, unseen_note

BETA = 2.0
_FEW_ROWS = 10


class Accumulator:
    """Evaluates batch by batch, in memory that does not grow with the rows.

    Everything equals `evaluate`'s result, except that curves and areas come from fine bins.
    """

    _binned = True

    def __init__(
        self,
        names: Sequence[str],
        *,
        positive: str | None = None,
        beta: float = BETA,
        resamples: int = RESAMPLES,
        confidence: float = CONFIDENCE,
        seed: int = 0,
    ) -> None:
        self.names = [spellings(name)[0] for name in names]
        self._columns = ColumnCheck(self.names) if isinstance(names, InferredNames) else None
        if not self.names or len(set(self.names)) < len(self.names):
            raise InputError("There must be at least one label name, and each only once.")
        named = [self.names.index(name) for name in spellings(positive) if name in self.names]
        if positive is not None and not named:
            raise InputError(
                f'The positive class "{positive}" is not a label. '
                f"Choose among: {', '.join(self.names[:10])}."
            )
        if not 0 < beta < 1e6:
            raise InputError(f"evaluation.beta must be a positive number, such as 2, not {beta}.")
        self._positive = None if positive is None else named[0]
        self._beta = float(beta)
        self._bootstrap = Bootstrap(resamples, confidence, seed)
        self._cells = Cells(seed)
        self._mixed_up = sparse.csr_array((len(self.names),) * 2, dtype=np.int64)
        self._alone = np.zeros(0, dtype=np.int64)  # per label, the rows that have only that label
        self._known = len(self.names)
        self._multilabel: bool | None = None
        self._tally: ProbabilityTally | None = None

    def update(
        self, gold: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray | None = None
    ) -> None:
        """Add a batch: indices into `names`, or 0/1 matrices with a column for each."""
        gold, predicted = np.asarray(gold), np.asarray(predicted)
        if len(gold) == len(predicted) == 0:
            return
        check_arrays(gold, predicted, len(self.names))
        if self._multilabel is None:
            self._start(gold.ndim == 2, probabilities)
        if self._multilabel != (gold.ndim == 2) or (self._tally is None) != (probabilities is None):
            raise InputError(
                "Every batch must have the form of the first: one label a row or several, "
                "with probabilities or without."
            )
        if self._tally is not None:
            probabilities = np.asarray(in_order(probabilities, self.names))
            if self._columns and probabilities.ndim == 2 and len(probabilities) == len(gold):
                self._columns.add(predicted, probabilities)
            self._tally.add(gold, predicted, probabilities, len(self.names))
        self._count(gold, predicted)

    def update_labels(
        self,
        gold_labels: Iterable[Any],
        predicted_labels: Iterable[Any],
        probabilities: np.ndarray | None = None,
    ) -> None:
        """Add a batch of label names. Labels not met before are appended to `names`."""
        gold, predicted, self.names = encode(gold_labels, predicted_labels, self.names)
        self.update(gold, predicted, probabilities)

    def result(self) -> Evaluation:
        if self._multilabel is None:
            raise InputError("There are no test rows to evaluate. Give at least one labelled row.")
        counts = as_counts(self._cells.totals())
        probabilities = self._tally.result(self._bootstrap.confidence) if self._tally else None
        scores = {key: float(value) for key, value in overall_scores(counts, self._beta).items()}
        intervals = self._intervals()
        return Evaluation(
            rows=int(counts.rows),
            multilabel=self._multilabel,
            positive=None if self._positive is None else self.names[self._positive],
            beta=self._beta,
            bootstrap=self._bootstrap,
            scores=scores,
            intervals=intervals,
            baseline=self._baseline(counts),
            per_class=self._per_class(counts, probabilities),
            confusion=self._mixed_up + sparse.diags_array(counts.hits, dtype=np.int64),
            probabilities=probabilities,
            notes=self._notes(counts) + _bias_note(scores, intervals),
        )

    def _start(self, multilabel: bool, probabilities: np.ndarray | None) -> None:
        self._multilabel = multilabel
        if probabilities is not None:
            self._known = np.shape(probabilities)[-1]
        if multilabel or (probabilities is not None and self._known != 2):
            if self._positive is not None:
                raise InputError("Only a binary task has a positive class. Leave it unset.")
        elif self._positive is None and self._known == 2:
            self._positive = 1
        if probabilities is not None:
            self._tally = ProbabilityTally(self._known, self._positive, self._binned)

    def _count(self, gold: np.ndarray, predicted: np.ndarray) -> None:
        n_labels = len(self.names)
        repeats = np.ones(len(gold), dtype=np.int64)
        if gold.ndim == 1:
            codes = gold.astype(np.int64) * n_labels + predicted.astype(np.int64)
            pairs, repeats = np.unique(codes, return_counts=True)
            gold, predicted = np.divmod(pairs, n_labels)
        truth, guess = indicators(gold, n_labels), indicators(predicted, n_labels)
        self._cells.add(outcomes(truth, guess), repeats)
        hits = truth * guess
        self._mixed_up.resize((n_labels, n_labels))
        self._mixed_up += (truth - hits).T @ ((guess - hits) * repeats[:, None])
        self._alone = np.pad(self._alone, (0, n_labels - len(self._alone)))
        self._alone += truth.T @ (repeats * (np.diff(truth.indptr) == 1))

    def _intervals(self) -> dict[str, Interval]:
        chunks = [
            overall_scores(as_counts(totals), self._beta)
            for totals in self._bootstrap.totals(self._cells)
        ]
        return {
            name: self._bootstrap.interval(np.concatenate([chunk[name] for chunk in chunks]))
            for name in (chunks[0] if chunks else ())
        }

    def _baseline(self, counts: Counts) -> Baseline:
        label = int(counts.support.argmax())
        chosen = np.arange(len(counts.support)) == label
        hits, predicted = counts.support * chosen, counts.rows * chosen
        scores = overall_scores(
            Counts(counts.rows, self._alone[label], hits, predicted, counts.support)
        )
        return Baseline(self.names[label], *(float(scores[key]) for key in Baseline._fields[1:]))

    def _per_class(self, counts: Counts, areas: ProbabilityScores | None) -> list[ClassScores]:
        scores = label_scores(counts.hits, counts.predicted, counts.support, self._beta)
        f_intervals = self._bootstrap.label_f_intervals(counts, self._beta)
        confidence = self._bootstrap.confidence
        table = np.c_[counts.hits, counts.predicted, counts.support].tolist()
        return [
            ClassScores(
                name=self.names[label],
                support=support,
                predicted=predicted,
                hits=hits,
                **{key: float(values[label]) for key, values in scores.items()},
                pr_auc=areas.label_pr_auc[label] if areas else None,
                roc_auc=areas.label_roc_auc[label] if areas else None,
                intervals={
                    "precision": wilson(hits, predicted, confidence),
                    "recall": wilson(hits, support, confidence),
                    **f_intervals[label],
                },
            )
            for label, (hits, predicted, support) in enumerate(table)
        ]

    def _notes(self, counts: Counts) -> list[str]:
        notes = self._columns.notes() if self._columns and self._tally else []
        if unseen := np.flatnonzero(counts.support[self._known :]).tolist():
            notes.append(unseen_note([self.names[self._known + index] for index in unseen]))
        rare = np.count_nonzero((counts.support > 0) & (counts.support < _FEW_ROWS))
        if self._bootstrap.resamples and rare:
            notes.append(
                f"Labels with fewer than {_FEW_ROWS} test rows: {rare:,}. Their F intervals, "
                "and those of the macro averages, are rough."
            )
        if self._bootstrap.resamples and counts.correct in (0, counts.rows):
            interval = wilson(int(counts.correct), int(counts.rows), self._bootstrap.confidence)
            notes.append(
                f"{'Every' if counts.correct else 'No'} test row is right, so the bootstrap "
                f"interval of accuracy has no width. Wilson's is {interval_text(interval)}."
            )
        if self._bootstrap.resamples and self._cells.grouped:
            notes.append(f"The bootstrap resampled {GROUPS:,} random groups of rows.")
        if self._tally and self._binned:
            notes.append("Curves and areas are approximate: they come from binned probabilities.")
        return notes


def _bias_note(scores: dict[str, float], intervals: dict[str, Interval]) -> list[str]:
    if all(
        low - 1e-9 <= scores[key] <= high + 1e-9
        for key, (low, high) in intervals.items()
        if key.startswith("macro")
    ):
        return []
    return [
        "A macro score lies outside its interval, since resamples leave rare labels out. "
        "Rely on the micro scores' intervals."
    ]


class _WholeTestSet(Accumulator):
    """Takes a single batch, and so can rank its probabilities exactly."""

    _binned = False


def evaluate(
    gold: np.ndarray,
    predicted: np.ndarray,
    names: Sequence[str],
    probabilities: np.ndarray | None = None,
    *,
    positive: str | None = None,
    beta: float = BETA,
    resamples: int = RESAMPLES,
    confidence: float = CONFIDENCE,
    seed: int = 0,
) -> Evaluation:
    """Score predictions: indices into `names`, shape (n,), or 0/1 matrices (n, len(names)).

    `probabilities` has a column for each label known to the model; `names` may go on with test
    labels that it never saw. A binary task's positive class is the second name unless stated.
    """
    accumulator = _WholeTestSet(
        names, positive=positive, beta=beta, resamples=resamples, confidence=confidence, seed=seed
    )
    accumulator.update(gold, predicted, probabilities)
    return accumulator.result()
