"""The scores that need predicted probabilities, accumulated batch by batch.

They are the PR and ROC areas, precision at k, log loss, calibration, coverage, and the scores of an
out-of-scope label.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.evaluation.coverage import Coverage, confidence_levels, confidence_of
from textclf_torch.evaluation.intervals import Bootstrap, Interval, wilson
from textclf_torch.evaluation.scores import ConfusionCounts

CALIBRATION_BINS = 10
_CURVE_POINTS = 200
_LOGIT_RANGE = 20.0
_K_VALUES = (1, 3, 5)


class Ranking(NamedTuple):
    """How the positive rows rank among the negative rows, from which PR and ROC curves follow.

    Entry i of each array is for the i-th highest distinct score among the positive rows.
    `positives` and `negatives_tied` count the rows with that score, and `negatives_above` the
    negative rows with a higher score.
    """

    positives: np.ndarray
    negatives_above: np.ndarray
    negatives_tied: np.ndarray
    n_negatives: int

    @property
    def defined(self) -> bool:
        """Whether there are both positive and negative rows, which the curves need."""
        return len(self.positives) > 0 and self.n_negatives > 0

    def precision(self) -> np.ndarray:
        hits = np.cumsum(self.positives)
        return hits / (hits + self.negatives_above + self.negatives_tied)

    def average_precision(self) -> float:
        """Return the sum over thresholds of precision times the gain in recall."""
        return float(np.average(self.precision(), weights=self.positives))

    def roc_auc(self) -> float:
        """Return the chance that a positive outscores a negative, a tie counting half."""
        above = np.average(self.negatives_above + self.negatives_tied / 2, weights=self.positives)
        return float(1 - above / self.n_negatives)

    def curve(self) -> list[tuple[float, float]]:
        """Return the PR curve as up to 200 (recall, precision) points, evenly spaced in recall."""
        recall = np.cumsum(self.positives) / self.positives.sum()
        kept = np.unique(np.searchsorted(recall, np.linspace(0, 1, _CURVE_POINTS)))
        return list(zip(recall[kept].tolist(), self.precision()[kept].tolist(), strict=True))


def _rank(truth: np.ndarray, scores: np.ndarray) -> Ranking:
    levels, positives = np.unique(scores[truth], return_counts=True)
    negatives = np.sort(scores[~truth])
    below = np.searchsorted(negatives, levels[::-1], side="left")
    up_to = np.searchsorted(negatives, levels[::-1], side="right")
    return Ranking(positives[::-1], len(negatives) - up_to, up_to - below, len(negatives))


class ExactRankings:
    """Ranks probabilities exactly. `add` must get the whole test set in a single call."""

    def add(self, truth: np.ndarray, scores: np.ndarray) -> None:
        self._truth, self._scores = truth, scores

    def ranking(self, label: int | None) -> Ranking:
        """Return one label's ranking. If `label` is None, all labels are pooled."""
        columns = slice(None) if label is None else label
        return _rank(self._truth[:, columns], self._scores[:, columns])


class BinnedRankings:
    """Ranks probabilities approximately, in constant memory, by keeping a histogram per label.

    The bins have equal width in log-odds, and probabilities in the same bin count as tied.
    """

    def __init__(self, n_labels: int) -> None:
        self._bins = int(np.clip(2**22 // n_labels, 512, 16_384))
        self._counts = np.zeros((0, 2, self._bins), dtype=np.int64)
        self._rows = 0

    def add(self, truth: np.ndarray, scores: np.ndarray) -> None:
        known, n_labels = len(self._counts), truth.shape[1]
        if n_labels > known:
            self._counts = np.pad(self._counts, ((0, n_labels - known), (0, 0), (0, 0)))
            # A label that is new in this batch was absent, with probability 0, in earlier rows.
            self._counts[known:, 0, -1] = self._rows
        with np.errstate(divide="ignore"):
            log_odds = np.log(scores) - np.log1p(-scores)
        position = (_LOGIT_RANGE - log_odds) * (self._bins / (2 * _LOGIT_RANGE))
        bins = np.clip(position, 0, self._bins - 1).astype(np.int64)
        bins += (2 * np.arange(n_labels) + truth) * self._bins
        np.add.at(self._counts.reshape(-1), bins.ravel(), 1)
        self._rows += len(truth)

    def ranking(self, label: int | None) -> Ranking:
        negatives, positives = self._counts.sum(axis=0) if label is None else self._counts[label]
        kept = positives > 0
        above = np.cumsum(negatives) - negatives
        return Ranking(positives[kept], above[kept], negatives[kept], int(negatives.sum()))


def hits_at_k(gold: np.ndarray, probabilities: np.ndarray) -> dict[str, tuple[np.ndarray, int]]:
    """Count the true labels among each row's k likeliest labels, for k = 1, 3 and 5.

    The result maps a key such as "precision_at_3" to the rows' counts, shape (n,), and to k. If the
    model has fewer than k labels, k is lowered to the number of labels.
    """
    remaining, rows = probabilities.astype(np.float64), np.arange(len(gold))
    hits = np.zeros(len(gold), np.int64)
    taken = 0
    by_key = {}
    for k in _K_VALUES:
        while taken < min(k, remaining.shape[1]):
            best = remaining.argmax(1)
            hits = hits + (gold[rows, best] != 0)
            remaining[rows, best] = -1
            taken += 1
        by_key[f"precision_at_{k}"] = hits, taken
    return by_key


class PrecisionAtK:
    """Accumulates the multilabel score "precision at k" over batches.

    For each k, it keeps a histogram of how many true labels a row has among its k likeliest.
    """

    def __init__(self) -> None:
        self._rows: dict[str, np.ndarray] = {}

    def add(self, gold: np.ndarray, probabilities: np.ndarray) -> None:
        for key, (hits, k) in hits_at_k(gold, probabilities).items():
            self._rows[key] = self._rows.get(key, 0) + np.bincount(hits, minlength=k + 1)

    def scores(self) -> dict[str, float]:
        return {key: float(_precision(rows)) for key, rows in self._rows.items()}

    def resampled(self, bootstrap: Bootstrap) -> dict[str, np.ndarray]:
        """Return each score in every bootstrap resample of the rows, shape (resamples,)."""
        draw = np.random.default_rng(bootstrap.seed).multinomial
        return {
            key: _precision(draw(rows.sum(), rows / rows.sum(), bootstrap.resamples))
            for key, rows in self._rows.items()
            if bootstrap.resamples
        }


def _precision(rows: np.ndarray) -> np.ndarray:
    """Return precision at k, where rows[..., i] counts the rows with i true labels in the top k."""
    return rows @ np.linspace(0, 1, rows.shape[-1]) / rows.sum(-1)


class CalibrationBin(NamedTuple):
    """One bin of a reliability diagram: its mean probability, observed frequency and count."""

    probability: float
    frequency: float
    size: int


@dataclass(frozen=True)
class ProbabilityScores:
    """The scores of an evaluation that are computed from predicted probabilities.

    `pr_auc` (average precision) and `roc_auc` are those of the positive class in a binary task, and
    otherwise the mean over labels. The micro areas pool all labels. An area is None if there are no
    positive rows or no negative rows. `pr_curve` is the positive class's curve in a binary task,
    and otherwise the pooled one. `answered` is the entry of `coverage` for the model's own
    `min_confidence`. `binned` says that the areas are approximate.
    """

    log_loss: float
    calibration_error: float
    pr_auc: float | None
    roc_auc: float | None
    micro_pr_auc: float | None
    micro_roc_auc: float | None
    label_pr_auc: list[float | None]
    label_roc_auc: list[float | None]
    pr_curve: list[tuple[float, float]]
    calibration: list[CalibrationBin]
    coverage: list[Coverage]
    binned: bool
    answered: Coverage | None = None


class ProbabilityTotals:
    """Accumulates the sums behind `ProbabilityScores`, batch by batch.

    For a binary task it keeps calibration bins for both classes, because the positive class may not
    be known until all rows have been counted.
    """

    def __init__(
        self, n_columns: int, binary: bool, binned: bool, min_confidence: float | None
    ) -> None:
        self._n_columns = self._n_labels = n_columns
        self._binary = binary
        self._rows = 0
        self._loss = 0.0
        self._loss_terms = 0
        self._rankings = BinnedRankings(n_columns) if binned else ExactRankings()
        self._calibration = np.zeros((2, 3, CALIBRATION_BINS))
        # For each level of confidence, the numbers of answered rows and of right answers.
        self._coverage = np.array(0)
        self._min_confidence = min_confidence
        self._levels = confidence_levels(min_confidence)

    def add(
        self, gold: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray, n_labels: int
    ) -> None:
        scores = self._padded(probabilities, len(gold), n_labels)
        epsilon = float(np.finfo(scores.dtype).eps)
        if gold.ndim == 2:
            truth = gold.astype(bool, copy=False)
            # A label that is new in this batch was absent, with probability 0, in earlier rows.
            self._calibration[0, 2, 0] += self._rows * (n_labels - self._n_labels)
            likelihood = np.where(truth, scores, 1 - scores)
            self._calibrate(scores.ravel(), truth.ravel())
            self._loss_terms = (self._rows + len(gold)) * n_labels
        else:
            truth = gold[:, None] == np.arange(n_labels)
            likelihood = scores[truth]
            columns: list[Any] = [0, 1] if self._binary else [scores.argmax(axis=1)]
            for table, column in enumerate(columns):
                self._calibrate(scores[np.arange(len(gold)), column], gold == column, table)
            self._loss_terms += len(gold)
        self._loss -= float(np.log(likelihood.clip(epsilon, 1 - epsilon)).sum(dtype=np.float64))
        self._rankings.add(truth, scores)
        answered = confidence_of(predicted, scores)[:, None] >= self._levels
        right = (gold == predicted).reshape(len(gold), -1).all(1)
        self._coverage = self._coverage + np.c_[answered.sum(0), answered[right].sum(0)]
        self._rows += len(gold)
        self._n_labels = n_labels

    def result(self, confidence: float, positive: int | None) -> ProbabilityScores:
        labels = [self._rankings.ranking(label) for label in range(self._n_labels)]
        pooled = self._rankings.ranking(None)
        pr = [ranking.average_precision() if ranking.defined else None for ranking in labels]
        roc = [ranking.roc_auc() if ranking.defined else None for ranking in labels]
        shown = pooled if positive is None else labels[positive]
        calibration = self._calibration[int(positive == 1)]
        stated, happened, sizes = calibration
        bins = calibration.T.tolist()
        coverage = [
            Coverage(level, n, n / self._rows, hits / n if n else None, wilson(hits, n, confidence))
            for level, (n, hits) in zip(self._levels, self._coverage.tolist(), strict=True)
        ]
        return ProbabilityScores(
            log_loss=self._loss / self._loss_terms,
            calibration_error=float(np.abs(stated - happened).sum() / sizes.sum()),
            pr_auc=_overall_area(pr, positive),
            roc_auc=_overall_area(roc, positive),
            micro_pr_auc=pooled.average_precision() if pooled.defined else None,
            micro_roc_auc=pooled.roc_auc() if pooled.defined else None,
            label_pr_auc=pr,
            label_roc_auc=roc,
            pr_curve=shown.curve() if shown.defined else [],
            calibration=[CalibrationBin(p / n, events / n, int(n)) for p, events, n in bins if n],
            coverage=coverage,
            binned=isinstance(self._rankings, BinnedRankings),
            answered=next(
                (entry for entry in coverage if entry.min_confidence == self._min_confidence), None
            ),
        )

    def _calibrate(self, stated: np.ndarray, happened: np.ndarray, table: int = 0) -> None:
        """Add predicted probabilities (`stated`) and their 0/1 results (`happened`) to the bins."""
        bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], stated)
        for row, weights in zip(self._calibration[table], (stated, happened, None), strict=True):
            row += np.bincount(bins, weights, minlength=CALIBRATION_BINS)

    def _padded(self, probabilities: np.ndarray, n_rows: int, n_labels: int) -> np.ndarray:
        """Check the probabilities, and give the labels unseen in training a column of zeros."""
        if probabilities.shape != (n_rows, self._n_columns) or self._n_columns > n_labels:
            raise InputError(
                f"`probabilities` has shape {probabilities.shape}. Give {n_rows:,} rows, with a "
                "column for each class of the model. `names` must start with those classes."
            )
        if not (probabilities.min() >= 0 and probabilities.max() <= 1 + 1e-5):
            raise InputError("`probabilities` must lie between 0 and 1, as predict_proba's do.")
        dtype = np.float32 if probabilities.dtype == np.float32 else np.float64
        scores = np.zeros((n_rows, n_labels), dtype=dtype)
        np.minimum(probabilities, 1, out=scores[:, : self._n_columns])
        return scores


def _overall_area(areas: list[float | None], positive: int | None) -> float | None:
    """Return the positive class's area if there is one, and otherwise the mean over labels."""
    if positive is not None:
        return areas[positive]
    defined = [area for area in areas if area is not None]
    return sum(defined) / len(defined) if defined else None


class RejectionScores(NamedTuple):
    """The scores of a model with an out-of-scope `label`, which means "none of these classes".

    `in_scope_accuracy` is the accuracy on the rows of the other classes, where predicting the
    out-of-scope label is wrong. `recall` is the share of out-of-scope rows that got that label.
    `roc_auc` says how well the probabilities separate out-of-scope rows from in-scope rows. A score
    is None if the test set has no rows to measure it on.
    """

    label: str
    in_scope_accuracy: float | None
    recall: float | None
    roc_auc: float | None
    intervals: dict[str, Interval]


class RejectionTotals:
    """Accumulates `RejectionScores` over batches. `label` is the index of the out-of-scope label.

    For the ROC area, a row's score is p / (p + q), where p is the probability of the out-of-scope
    label and q is the highest probability of any other label.
    """

    def __init__(self, label: int, binned: bool) -> None:
        self.label = label
        self._rankings = BinnedRankings(1) if binned else ExactRankings()
        self._ranked = False

    def add(self, gold: np.ndarray, probabilities: np.ndarray) -> None:
        outside = probabilities[:, self.label]
        best = np.delete(probabilities, self.label, 1).max(1)
        self._rankings.add((gold == self.label)[:, None], (outside / (outside + best))[:, None])
        self._ranked = True

    def result(
        self, names: list[str], counts: ConfusionCounts, confidence: float
    ) -> RejectionScores:
        hits, rows = int(counts.hits[self.label]), int(counts.support[self.label])
        rates = {
            "in_scope_accuracy": (int(counts.correct) - hits, int(counts.rows) - rows),
            "recall": (hits, rows),
        }
        accuracy, recall = (right / n if n else None for right, n in rates.values())
        intervals = {key: wilson(right, n, confidence) for key, (right, n) in rates.items() if n}
        ranking = self._rankings.ranking(0) if self._ranked else None
        area = ranking.roc_auc() if ranking and ranking.defined else None
        return RejectionScores(names[self.label], accuracy, recall, area, intervals)
