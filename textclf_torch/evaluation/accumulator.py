"""Compute an Evaluation from predictions, all at once or a batch at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch._core.formatting import listing
from textclf_torch._core.validation import Fraction, checked
from textclf_torch.errors import InputError
from textclf_torch.evaluation import resampling
from textclf_torch.evaluation.columns import ColumnCheck, InferredNames, in_order
from textclf_torch.evaluation.encoding import encode, spellings
from textclf_torch.evaluation.formatting import interval_text, unseen_note
from textclf_torch.evaluation.intervals import (
    BETA,
    CONFIDENCE,
    RESAMPLES,
    Bootstrap,
    check_beta,
    wilson,
)
from textclf_torch.evaluation.outcomes import GROUPS, OutcomeCounts, as_counts, indicators, outcomes
from textclf_torch.evaluation.probabilities import ProbabilityScores, ProbabilityTotals
from textclf_torch.evaluation.results import Baseline, ClassScores, Evaluation
from textclf_torch.evaluation.scores import Counts, check_arrays, label_scores, overall_scores
from textclf_torch.evaluation.top_k import TopHits

_FEW_ROWS = 10


class Accumulator:
    """Evaluate batch by batch in constant memory. Curves and areas come from binned probabilities.

    Parameters
    ----------
    names, positive, beta, resamples, confidence, seed, min_confidence
        As in `evaluate`.

    Examples
    --------
    >>> accumulator = Accumulator(["ham", "spam"])
    >>> accumulator.update([0, 1], [0, 0])
    >>> accumulator.result().scores["accuracy"]
    0.5
    """

    def __init__(
        self,
        names: Sequence[str],
        *,
        positive: str | None = None,
        beta: float = BETA,
        resamples: int = RESAMPLES,
        confidence: float = CONFIDENCE,
        seed: int = 0,
        min_confidence: float | None = None,
    ) -> None:
        self.names = [spellings(name)[0] for name in names]
        if not self.names or len(set(self.names)) < len(self.names):
            raise InputError("`names` must hold at least one label, and each only once.")
        named = [self.names.index(name) for name in spellings(positive) if name in self.names]
        if positive is not None and not named:
            raise InputError(f"`positive={positive!r}` is not a label ({listing(self.names, 10)}).")
        self._positive = None if positive is None else named[0]
        self._beta, self._bootstrap = check_beta(beta), Bootstrap(resamples, confidence, seed)
        self._columns = ColumnCheck(self.names) if isinstance(names, InferredNames) else None
        self._outcomes, self._n_known, self._binned = OutcomeCounts(seed), len(self.names), True
        self._confusions = sparse.csr_array((len(self.names),) * 2, dtype=np.int64)
        self._sole_label_rows = np.zeros(0, dtype=np.int64)
        self._multilabel: bool | None = None
        self._totals: ProbabilityTotals | None = None
        self._min_confidence = checked("min_confidence", min_confidence, Fraction | None)
        self._top = TopHits()

    def update(
        self, gold: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray | None = None
    ) -> None:
        """Add a batch of test rows.

        Parameters
        ----------
        gold, predicted, probabilities
            As in `evaluate`, in the same form for every batch.

        Examples
        --------
        >>> Accumulator(["ham", "spam"]).update([0, 1], [0, 0], [[0.9, 0.1], [0.6, 0.4]])
        """
        gold, predicted = (np.asarray(in_order(one, self.names)) for one in (gold, predicted))
        if len(gold) == len(predicted) == 0:
            return
        check_arrays(gold, predicted, len(self.names))
        if self._multilabel is None:
            self._start(gold.ndim == 2, probabilities)
        if (self._multilabel, self._totals is None) != (gold.ndim == 2, probabilities is None):
            raise InputError(
                "Every batch must have the form of the first: one label a row or several, "
                "with probabilities or without."
            )
        if self._totals:
            probabilities = np.asarray(in_order(probabilities, self.names))
            if self._columns and probabilities.shape[:-1] == (len(gold),):
                self._columns.add(predicted, probabilities)
            self._totals.add(gold, predicted, probabilities, len(self.names))
            if self._multilabel:
                self._top.add(gold, probabilities)
        self._count(gold, predicted)

    def update_labels(
        self,
        gold_labels: Iterable[Any],
        predicted_labels: Iterable[Any],
        probabilities: np.ndarray | None = None,
    ) -> None:
        """Add a batch of labels as `encode` takes them. New labels are appended to `names`."""
        gold, predicted, self.names = encode(gold_labels, predicted_labels, self.names)
        self.update(gold, predicted, probabilities)

    def result(self) -> Evaluation:
        """Return the evaluation of all the batches so far.

        Examples
        --------
        >>> accumulator = Accumulator(["ham", "spam"])
        >>> accumulator.update([0, 1], [0, 0])
        >>> accumulator.result().rows
        2
        """
        if self._multilabel is None:
            raise InputError("There are no test rows to evaluate. Give at least one labelled row.")
        counts, level = as_counts(self._outcomes.totals()), self._bootstrap.confidence
        areas = self._totals.result(level) if self._totals else None
        scores = {key: float(value) for key, value in overall_scores(counts, self._beta).items()}
        resampled = resampling.bootstrap_totals(self._outcomes, self._bootstrap)
        chunks = [overall_scores(as_counts(totals), self._beta) for totals in resampled]
        values = {key: np.concatenate([one[key] for one in chunks]) for key in scores if chunks}
        scores |= self._top.scores()
        values |= self._top.resampled(self._bootstrap)
        intervals = {key: resampling.percentile_interval(values[key], level) for key in values}
        outside = [
            k for k, v in intervals.items() if not v.low - 1e-9 <= scores[k] <= v.high + 1e-9
        ]
        return Evaluation(
            rows=int(counts.rows),
            multilabel=self._multilabel,
            positive=None if self._positive is None else self.names[self._positive],
            beta=self._beta,
            bootstrap=self._bootstrap,
            scores=scores,
            intervals=intervals,
            baseline=self._baseline(counts),
            per_class=self._per_class(counts, areas),
            confusion=self._confusions + sparse.diags_array(counts.hits, dtype=np.int64),
            probabilities=areas,
            notes=self._notes(counts, biased=any(key.startswith("macro") for key in outside)),
        )

    def _start(self, multilabel: bool, probabilities: np.ndarray | None) -> None:
        self._multilabel = multilabel
        if probabilities is not None:
            self._n_known = np.shape(probabilities)[-1]
        if multilabel or (probabilities is not None and self._n_known != 2):
            if self._positive is not None:
                raise InputError("Only a binary task has a positive class. Leave `positive` unset.")
        elif self._positive is None and self._n_known == 2:
            self._positive = 1
        if probabilities is not None:
            self._totals = ProbabilityTotals(
                self._n_known, self._positive, self._binned, self._min_confidence
            )

    def _count(self, gold: np.ndarray, predicted: np.ndarray) -> None:
        n_labels, repeats = len(self.names), np.ones(len(gold), dtype=np.int64)
        if gold.ndim == 1:
            codes = gold.astype(np.int64) * n_labels + predicted.astype(np.int64)
            pairs, repeats = np.unique(codes, return_counts=True)
            gold, predicted = np.divmod(pairs, n_labels)
        truth, guess = indicators(gold, n_labels), indicators(predicted, n_labels)
        self._outcomes.add(outcomes(truth, guess), repeats)
        hits = truth * guess
        self._confusions.resize((n_labels, n_labels))
        self._confusions += (truth - hits).T @ ((guess - hits) * repeats[:, None])
        earlier = np.pad(self._sole_label_rows, (0, n_labels - len(self._sole_label_rows)))
        self._sole_label_rows = earlier + truth.T @ (repeats * (np.diff(truth.indptr) == 1))

    def _baseline(self, counts: Counts) -> Baseline:
        label = int(counts.support.argmax())
        chosen = np.arange(len(counts.support)) == label
        answers = self._sole_label_rows[label], counts.support * chosen, counts.rows * chosen
        scores = overall_scores(Counts(counts.rows, *answers, counts.support))
        return Baseline(self.names[label], *(float(scores[key]) for key in Baseline._fields[1:]))

    def _per_class(self, counts: Counts, areas: ProbabilityScores | None) -> list[ClassScores]:
        scores = label_scores(counts.hits, counts.predicted, counts.support, self._beta)
        f_intervals = resampling.label_f_intervals(counts, self._beta, self._bootstrap)
        table = np.c_[counts.support, counts.predicted, counts.hits].tolist()
        level, found = self._bootstrap.confidence, []
        for label, (support, predicted, hits) in enumerate(table):
            name, trials = self.names[label], {"precision": predicted, "recall": support}
            intervals = {k: wilson(hits, n, level) for k, n in trials.items()} | f_intervals[label]
            values: dict[str, Any] = {key: float(one[label]) for key, one in scores.items()}
            values["pr_auc"] = areas.label_pr_auc[label] if areas else None
            values["roc_auc"] = areas.label_roc_auc[label] if areas else None
            found.append(ClassScores(name, support, predicted, hits, **values, intervals=intervals))
        return found

    def _notes(self, counts: Counts, biased: bool) -> list[str]:
        notes = self._columns.notes() if self._columns and self._totals else []
        if unseen := np.flatnonzero(counts.support[self._n_known :]).tolist():
            notes.append(unseen_note([self.names[self._n_known + index] for index in unseen]))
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
        if self._bootstrap.resamples and self._outcomes.groups is not None:
            notes.append(f"The bootstrap resampled {GROUPS:,} random groups of rows.")
        if self._totals and self._binned:
            notes.append("Curves and areas are approximate: they come from binned probabilities.")
        if biased:
            notes.append(
                "A macro score lies outside its interval, since resamples leave rare labels out. "
                "Rely on the micro scores' intervals."
            )
        return notes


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
    min_confidence: float | None = None,
    groups: Any = None,
) -> Evaluation:
    """Score predictions, with confidence intervals.

    Parameters
    ----------
    gold, predicted, names
        What `encode` returns: indices into the label names, shape (n,), or 0/1 matrices.
    probabilities
        A column for each class of the model. `names` lists those first, then any unseen labels.
    positive, beta
        A binary task's positive class, by default the second; and the weight of recall in F-beta.
    resamples, confidence, seed
        The number of bootstrap resamples (0 for none), the intervals' level, and the random seed.
    min_confidence
        Where the model abstains. It adds that level to the coverage; other scores take every row.
    groups
        A value for each row, such as its author. The intervals then take whole groups as units.

    Examples
    --------
    >>> evaluate(*encode(["spam", "ham"], ["spam", "spam"])).scores["accuracy"]
    0.5
    """
    bootstrap = Bootstrap(resamples, confidence, seed)
    resamples = resamples if groups is None else 0
    accumulator = Accumulator(
        names,
        positive=positive,
        beta=beta,
        resamples=resamples,
        confidence=confidence,
        seed=seed,
        min_confidence=min_confidence,
    )
    accumulator._binned = False  # A single batch can be ranked exactly.
    accumulator.update(gold, predicted, probabilities)
    if groups is None:
        return accumulator.result()
    from textclf_torch.evaluation.clusters import by_groups

    gold, predicted = (np.asarray(in_order(one, accumulator.names)) for one in (gold, predicted))
    if probabilities is not None:
        probabilities = np.asarray(in_order(probabilities, accumulator.names))
    return by_groups(accumulator.result(), gold, predicted, probabilities, groups, bootstrap)
