"""Compute an `Evaluation` from predictions, either all at once or a batch at a time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch._core.formatting import listing
from textclf_torch._core.labels import find_label, infer_positive_class
from textclf_torch._core.validation import Fraction, checked
from textclf_torch.errors import InputError
from textclf_torch.evaluation.bootstrap import (
    interval_over_rows,
    label_f_intervals,
    resampled_scores,
)
from textclf_torch.evaluation.coverage import NEVER, apply_min_confidence, is_abstention
from textclf_torch.evaluation.encoding import (
    ColumnCheck,
    Encoded,
    InferredNames,
    encode,
    order_columns,
    pad_unseen,
    spellings,
)
from textclf_torch.evaluation.formatting import unseen_note
from textclf_torch.evaluation.intervals import Bootstrap, wilson
from textclf_torch.evaluation.outcomes import OutcomeCounts, as_counts, indicators, outcomes
from textclf_torch.evaluation.probabilities import (
    PrecisionAtK,
    ProbabilityScores,
    ProbabilityTotals,
    RejectionTotals,
)
from textclf_torch.evaluation.results import Baseline, ClassScores, Evaluation
from textclf_torch.evaluation.scores import (
    ConfusionCounts,
    check_arrays,
    label_scores,
    overall_scores,
)
from textclf_torch.evaluation.slices import as_columns, with_slices
from textclf_torch.evaluation.units import Units
from textclf_torch.settings.command_settings import Beta, ScoringSettings

# A label with fewer test rows than this gets a note that its intervals are approximate.
_FEW_ROWS = 10
# The majority baseline needs the count of each set of true labels. To bound memory, the rarer half
# of the sets is forgotten whenever there are more than this.
_MAX_LABEL_SETS = 100_000


class Accumulator:
    """Evaluate a test set batch by batch, in constant memory.

    The PR and ROC curves and their areas are computed from binned probabilities, so they are
    approximate. All other scores equal those of `evaluate`.

    Parameters
    ----------
    names, positive, beta, resamples, confidence, seed, min_confidence, out_of_scope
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
        beta: float = ScoringSettings.beta,
        resamples: int = ScoringSettings.resamples,
        confidence: float = ScoringSettings.confidence,
        seed: int = 0,
        min_confidence: float | None = None,
        out_of_scope: Any = None,
    ) -> None:
        self.names = [spellings(name)[0] for name in names]
        if not self.names or len(set(self.names)) < len(self.names):
            raise InputError("`names` must hold at least one label, and each only once.")
        self._positive = self._index("positive", positive)
        self._out_of_scope = self._index("out_of_scope", out_of_scope)
        self._rejection: RejectionTotals | None = None
        self._beta = checked("beta", beta, Beta)
        self._bootstrap = Bootstrap(resamples, confidence, seed)
        self._name_check = ColumnCheck(self.names) if isinstance(names, InferredNames) else None
        self._outcomes = OutcomeCounts(seed)
        # The number of classes that the model knows. Any further names occur only in the test rows.
        self._n_known = len(self.names)
        self._binned = True
        self._label_intervals = True
        self._confusions = sparse.csr_array((len(self.names),) * 2, dtype=np.int64)
        # How many rows have each set of true labels. The majority baseline needs this.
        self._label_sets: Counter[tuple[int, ...]] = Counter()
        self._multilabel: bool | None = None
        self._binary = False
        self._totals: ProbabilityTotals | None = None
        self._min_confidence = min_confidence
        if min_confidence != NEVER:
            checked("min_confidence", min_confidence, Fraction | None)
        self._at_k = PrecisionAtK()
        self._n_abstained = 0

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
        gold, predicted = (np.asarray(order_columns(y, self.names)) for y in (gold, predicted))
        if len(gold) == len(predicted) == 0:
            return
        check_arrays(gold, predicted, len(self.names))
        if self._multilabel is None:
            self._start(gold.ndim == 2, probabilities)
        if (self._multilabel, self._totals is None) != (gold.ndim == 2, probabilities is None):
            raise InputError(
                "This batch differs in form from the first. All batches must be single-label or "
                "all multilabel, and either all or none must have probabilities."
            )
        if self._totals:
            probabilities = np.asarray(order_columns(probabilities, self.names))
            if self._name_check and probabilities.shape[:-1] == (len(gold),):
                self._name_check.add(predicted, probabilities)
            self._totals.add(gold, predicted, probabilities, len(self.names))
            if self._rejection:
                self._rejection.add(gold, probabilities)
            if self._multilabel:
                self._at_k.add(gold, probabilities)
            padded = pad_unseen(probabilities, len(self.names)).astype(np.float64)
            predicted = apply_min_confidence(predicted, padded, self._min_confidence)
        self._count(gold, predicted)

    def update_labels(
        self,
        gold_labels: Iterable[Any],
        predicted_labels: Iterable[Any],
        probabilities: np.ndarray | None = None,
    ) -> Encoded:
        """Encode and add a batch of raw labels. Labels not yet in `names` are appended to it."""
        encoded = encode(gold_labels, predicted_labels, self.names)
        self.names = encoded.names
        self.update(encoded.gold, encoded.predicted, probabilities)
        return encoded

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
        counts = as_counts(self._outcomes.totals())
        level = self._bootstrap.confidence
        positive = self._positive_class(counts)
        areas = self._totals.result(level, positive) if self._totals else None
        scores = {key: float(value) for key, value in overall_scores(counts, self._beta).items()}
        with ThreadPoolExecutor(1) as thread:  # The two bootstraps release the GIL as they draw.
            per_class = thread.submit(self._per_class, counts, areas)
            values = resampled_scores(self._outcomes, self._bootstrap, self._beta)
        scores |= self._at_k.scores()
        values |= self._at_k.resampled(self._bootstrap)
        intervals = {
            key: interval_over_rows(key, scores[key], values[key], counts, level, self._beta)
            for key in values
        }
        rejection = self._rejection.result(self.names, counts, level) if self._rejection else None
        return Evaluation(
            rows=int(counts.rows),
            multilabel=self._multilabel,
            positive=None if positive is None else self.names[positive],
            beta=self._beta,
            bootstrap=self._bootstrap,
            scores=scores,
            intervals=intervals,
            baseline=self._baseline(counts),
            per_class=per_class.result(),
            confusion=self._confusions + sparse.diags_array(counts.hits, dtype=np.int64),
            probabilities=areas,
            notes=self._notes(counts),
            out_of_scope=rejection,
        )

    def _index(self, setting: str, label: Any) -> int | None:
        """Return the index in `names` of the label that a setting names, or None if it is unset."""
        if label is None:
            return None
        for name in spellings(label):
            if name in self.names:
                return self.names.index(name)
        position = find_label(label, self.names)
        if position is None:
            raise InputError(
                f"`{setting}={label!r}` is not a label. Use one of {listing(self.names, 10)}."
            )
        return position

    def _start(self, multilabel: bool, probabilities: np.ndarray | None) -> None:
        """Infer the task from the first batch, and check that the settings fit that task."""
        self._multilabel = multilabel
        if probabilities is not None:
            self._n_known = np.shape(probabilities)[-1]
        self._binary = not multilabel and self._n_known == 2
        known_not_binary = multilabel or (probabilities is not None and not self._binary)
        if known_not_binary and self._positive is not None:
            raise InputError("Only a binary task has a positive class. Leave `positive` unset.")
        if self._out_of_scope is not None:
            if multilabel:
                raise InputError(
                    "`out_of_scope` needs single-label data, but these rows are multilabel. "
                    "Leave it unset."
                )
            self._rejection = RejectionTotals(self._out_of_scope, self._binned)
        if probabilities is not None:
            self._totals = ProbabilityTotals(
                self._n_known, self._binary, self._binned, self._min_confidence
            )

    def _count(self, gold: np.ndarray, predicted: np.ndarray) -> None:
        n_labels = len(self.names)
        repeats = np.ones(len(gold), dtype=np.int64)
        if gold.ndim == 1:
            # Count each distinct pair of a true and a predicted label once, with its repeats.
            codes = gold.astype(np.int64) * (n_labels + 1) + predicted.astype(np.int64) + 1
            pairs, repeats = np.unique(codes, return_counts=True)
            gold, predicted = pairs // (n_labels + 1), pairs % (n_labels + 1) - 1
        truth, guess = indicators(gold, n_labels), indicators(predicted, n_labels)
        self._outcomes.add(outcomes(truth, guess, is_abstention(predicted)), repeats)
        self._n_abstained += int(repeats[is_abstention(predicted)].sum())
        hits = truth * guess
        self._confusions.resize((n_labels, n_labels))
        self._confusions += (truth - hits).T @ ((guess - hits) * repeats[:, None])
        labels = truth.sorted_indices().indices.tolist()
        for (start, end), n in zip(pairwise(truth.indptr.tolist()), repeats.tolist(), strict=True):
            self._label_sets[tuple(labels[start:end])] += n
        if len(self._label_sets) > _MAX_LABEL_SETS:
            self._label_sets = Counter(dict(self._label_sets.most_common(_MAX_LABEL_SETS // 2)))

    def _positive_class(self, counts: ConfusionCounts) -> int | None:
        """Return the index of a binary task's positive class, or None for any other task.

        Unless the user chose one, it is the class with a name such as "yes", or else the rarer one.
        """
        if self._positive is not None or not self._binary:
            return self._positive
        evident = infer_positive_class(self.names[:2])
        return int(counts.support[1] <= counts.support[0]) if evident is None else evident

    def _baseline(self, counts: ConfusionCounts) -> Baseline:
        """Return the scores of always predicting the most frequent true label, or set of labels."""
        labels = min(self._label_sets, key=lambda labels: (-self._label_sets[labels], labels))
        chosen = np.isin(np.arange(len(counts.support)), labels)
        correct = np.array(self._label_sets[labels])
        hits = counts.support * chosen
        constant = counts._replace(correct=correct, hits=hits, predicted=counts.rows * chosen)
        scores = overall_scores(constant)
        name = ", ".join(self.names[label] for label in labels) or "(no label)"
        return Baseline(name, *(float(scores[key]) for key in Baseline._fields[1:]))

    def _per_class(
        self, counts: ConfusionCounts, areas: ProbabilityScores | None
    ) -> list[ClassScores]:
        scores = label_scores(counts.hits, counts.predicted, counts.support, self._beta)
        bootstrap = (
            self._bootstrap if self._label_intervals else replace(self._bootstrap, resamples=0)
        )
        f_intervals = label_f_intervals(counts, self._beta, bootstrap)
        level = self._bootstrap.confidence
        table = np.c_[counts.support, counts.predicted, counts.hits].tolist()
        return [
            ClassScores(
                name=self.names[label],
                support=support,
                predicted=predicted,
                hits=hits,
                precision=float(scores["precision"][label]),
                recall=float(scores["recall"][label]),
                f1=float(scores["f1"][label]),
                fbeta=float(scores["fbeta"][label]),
                pr_auc=areas.label_pr_auc[label] if areas else None,
                roc_auc=areas.label_roc_auc[label] if areas else None,
                intervals={
                    "precision": wilson(hits, predicted, level),
                    "recall": wilson(hits, support, level),
                    **f_intervals[label],
                },
            )
            for label, (support, predicted, hits) in enumerate(table)
        ]

    def _notes(self, counts: ConfusionCounts) -> list[str]:
        notes = self._name_check.notes() if self._name_check and self._totals else []
        if unseen := np.flatnonzero(counts.support[self._n_known :]).tolist():
            notes.append(unseen_note([self.names[self._n_known + index] for index in unseen]))
        rare = np.count_nonzero((counts.support > 0) & (counts.support < _FEW_ROWS))
        if self._bootstrap.resamples and rare:
            notes.append(
                f"Labels with fewer than {_FEW_ROWS} test rows: {rare:,}. "
                "The intervals of their F scores are only approximate."
            )
        if self._bootstrap.resamples and (buckets := self._outcomes.buckets) is not None:
            notes.append(
                f"To save memory, the bootstrap resampled {buckets.shape[0]:,} random buckets of "
                "rows instead of single rows."
            )
        if self._totals and self._binned:
            notes.append(
                "The PR and ROC curves and their areas are approximate, because they were computed "
                "from binned probabilities."
            )
        if abstained := self._n_abstained:
            notes.append(
                f"Rows with no answer: {abstained:,}. They lower accuracy and recall, and leave "
                "precision as it is."
            )
        return notes


def evaluate(
    gold: np.ndarray,
    predicted: np.ndarray,
    names: Sequence[str],
    probabilities: np.ndarray | None = None,
    *,
    positive: str | None = None,
    beta: float = ScoringSettings.beta,
    resamples: int = ScoringSettings.resamples,
    confidence: float = ScoringSettings.confidence,
    seed: int = 0,
    min_confidence: float | None = None,
    out_of_scope: Any = None,
    groups: Any = None,
    slices: Any = None,
    label_intervals: bool = True,
) -> Evaluation:
    """Score predictions, with confidence intervals.

    Parameters
    ----------
    gold, predicted, names
        What `encode` returns: indices into the label names, shape (n,), or 0/1 matrices.
    probabilities
        An array with a column for each class of the model. `names` must list those classes first,
        followed by any test labels that the model never saw.
    positive, beta
        A binary task's positive class, and the weight of recall in F-beta. By default the class is
        the one named 1, true or yes, and otherwise the one that is rarer in `gold`.
    resamples, confidence, seed
        The number of bootstrap resamples (0 for none), the intervals' level, and the random seed.
    min_confidence
        The model abstains on rows below this confidence. Such a row lowers accuracy and its true
        label's recall, but no label's precision.
    out_of_scope
        The label that means "none of these". The result's `out_of_scope` then has its scores.
    groups
        A value for each row, such as its author. The intervals then resample whole groups.
    slices
        A DataFrame, or a dict of columns, with a value for each row. The result's `slices` then
        has the scores of each value's rows.
    label_intervals
        Whether to bootstrap each label's F scores too, which is slow with hundreds of labels.

    Examples
    --------
    >>> evaluate(*encode(["spam", "ham"], ["spam", "spam"])).scores["accuracy"]
    0.5
    """
    bootstrap = Bootstrap(resamples, confidence, seed)
    units = Units.of(len(gold), groups)
    accumulator = Accumulator(
        names,
        positive=positive,
        beta=beta,
        resamples=units.row_resamples(bootstrap),
        confidence=confidence,
        seed=seed,
        min_confidence=min_confidence,
        out_of_scope=out_of_scope,
    )
    accumulator._binned = False  # All rows are in one batch, so the curves can be exact.
    accumulator._label_intervals = label_intervals
    names = accumulator.names
    gold = np.asarray(order_columns(gold, names))
    predicted = np.asarray(order_columns(predicted, names))
    if probabilities is not None:
        probabilities = np.asarray(order_columns(probabilities, names))
    accumulator.update(gold, predicted, probabilities)
    encoded = Encoded(gold, predicted, names)
    result = units.with_intervals(
        accumulator.result(), encoded, probabilities, min_confidence, bootstrap
    )
    if slices is None:
        return result
    if probabilities is not None:
        padded = pad_unseen(probabilities, len(names)).astype(float)
        predicted = apply_min_confidence(predicted, padded, min_confidence)
    batch = gold, predicted, as_columns(slices, result.rows)
    return with_slices(result, lambda: [batch], units)
