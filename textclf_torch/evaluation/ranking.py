"""Scores that rank probabilities: precision-recall curves, PR and ROC areas, and precision at k."""

from typing import NamedTuple

import numpy as np

from textclf_torch.evaluation.intervals import Bootstrap

_CURVE_POINTS = 200
_LOGIT_RANGE = 20.0
_K_VALUES = (1, 3, 5)


class Ranking(NamedTuple):
    """Each array has an entry for each distinct score of a positive, from the highest down."""

    positives: np.ndarray
    negatives_above: np.ndarray
    negatives_tied: np.ndarray
    n_negatives: int

    @property
    def defined(self) -> bool:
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
        """Return (recall, precision) points, thinned to evenly spaced recalls."""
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
    """Holds one batch, the whole test set: truth and scores, both (n, n_labels)."""

    def add(self, truth: np.ndarray, scores: np.ndarray) -> None:
        self._truth, self._scores = truth, scores

    def ranking(self, label: int | None) -> Ranking:
        """Return one label's ranking, or with None that of all labels pooled."""
        columns = slice(None) if label is None else label
        return _rank(self._truth[:, columns], self._scores[:, columns])


class BinnedRankings:
    """Counts scores in bins of equal width in log-odds, so scores in one bin count as tied."""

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
    """Return each row's number of true labels among its k likeliest, and k, by the score's key."""
    remaining, rows = probabilities.astype(np.float64), np.arange(len(gold))
    hits, taken, by_key = np.zeros(len(gold), np.int64), 0, {}
    for k in _K_VALUES:
        while taken < min(k, remaining.shape[1]):
            best = remaining.argmax(1)
            hits = hits + (gold[rows, best] != 0)
            remaining[rows, best], taken = -1, taken + 1
        by_key[f"precision_at_{k}"] = hits, taken
    return by_key


class PrecisionAtK:
    """Counts the rows that have 0, 1, ..., k true labels among their k likeliest, for each k.

    If the model has fewer than k labels, k is lowered to their number.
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
    return rows @ np.linspace(0, 1, rows.shape[-1]) / rows.sum(-1)
