"""Scores of probabilities: log loss, calibration, coverage, and the areas under the curves."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.evaluation.coverage import Coverage, confidence_levels, confidence_of
from textclf_torch.evaluation.intervals import wilson
from textclf_torch.evaluation.ranking import BinnedRankings, ExactRankings

CALIBRATION_BINS = 10


class CalibrationBin(NamedTuple):
    probability: float
    frequency: float
    size: int


@dataclass(frozen=True)
class ProbabilityScores:
    """The scores that need probabilities. An area is None if either class has no rows.

    `pr_auc` (average precision) and `roc_auc` are the positive class's in a binary task, and
    otherwise the mean over labels. The micro areas pool all labels, as the curve does unless the
    task is binary. `answered` is the entry of `coverage` for the model's own `min_confidence`.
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
    """Sums what `ProbabilityScores` needs over batches.

    A binary task keeps a calibration for both classes, since the positive one is chosen last.
    """

    def __init__(
        self, n_columns: int, binary: bool, binned: bool, min_confidence: float | None
    ) -> None:
        self._n_columns = self._n_labels = n_columns
        self._binary, self._rows, self._loss_terms, self._loss = binary, 0, 0, 0.0
        self._rankings = BinnedRankings(n_columns) if binned else ExactRankings()
        self._calibration = np.zeros((2, 3, CALIBRATION_BINS))
        self._coverage, self._min_confidence = np.array(0), min_confidence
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
        pr = [one.average_precision() if one.defined else None for one in labels]
        roc = [one.roc_auc() if one.defined else None for one in labels]
        shown = pooled if positive is None else labels[positive]
        calibration = self._calibration[int(positive == 1)]
        (stated, happened, sizes), bins = calibration, calibration.T.tolist()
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
            answered=next((c for c in coverage if c.min_confidence == self._min_confidence), None),
        )

    def _calibrate(self, stated: np.ndarray, happened: np.ndarray, table: int = 0) -> None:
        bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], stated)
        for row, weights in zip(self._calibration[table], (stated, happened, None), strict=True):
            row += np.bincount(bins, weights, minlength=CALIBRATION_BINS)

    def _padded(self, probabilities: np.ndarray, n_rows: int, n_labels: int) -> np.ndarray:
        """Check the probabilities, and give the labels unseen in training a column of zeros."""
        if probabilities.shape != (n_rows, self._n_columns) or self._n_columns > n_labels:
            raise InputError(
                f"`probabilities` has shape {probabilities.shape}. Give {n_rows:,} rows, with a "
                "column for each class of the model, and list those first in `names`."
            )
        if not (probabilities.min() >= 0 and probabilities.max() <= 1 + 1e-5):
            raise InputError("`probabilities` must lie between 0 and 1, as predict_proba's do.")
        dtype = np.float32 if probabilities.dtype == np.float32 else np.float64
        scores = np.zeros((n_rows, n_labels), dtype=dtype)
        np.minimum(probabilities, 1, out=scores[:, : self._n_columns])
        return scores


def _overall_area(areas: list[float | None], positive: int | None) -> float | None:
    if positive is not None:
        return areas[positive]
    defined = [area for area in areas if area is not None]
    return sum(defined) / len(defined) if defined else None
