"""The scores of a model that has a label for "none of these"."""

from typing import NamedTuple

import numpy as np

from textclf_torch.evaluation.intervals import Interval, wilson
from textclf_torch.evaluation.ranking import BinnedRankings, ExactRankings
from textclf_torch.evaluation.scores import ConfusionCounts


class RejectionScores(NamedTuple):
    """A rejected in-scope row counts as wrong. A score is None if it has no rows.

    `roc_auc` is the chance that an out-of-scope row is nearer to rejection than an in-scope row.
    """

    label: str
    in_scope_accuracy: float | None
    recall: float | None
    roc_auc: float | None
    intervals: dict[str, Interval]


class RejectionTotals:
    """Ranks the rows by the probability of the out-of-scope `label` against the best other one."""

    def __init__(self, label: int, binned: bool) -> None:
        self.label, self._rankings = label, BinnedRankings(1) if binned else ExactRankings()
        self._ranked = False

    def add(self, gold: np.ndarray, probabilities: np.ndarray) -> None:
        outside, best = probabilities[:, self.label], np.delete(probabilities, self.label, 1).max(1)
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
