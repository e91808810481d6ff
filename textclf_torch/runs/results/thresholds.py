"""Count what other thresholds would have flagged among the test rows, in constant memory."""

import numpy as np
from scipy.special import expit

from textclf_torch._core.labels import indicator
from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.coverage import NEVER
from textclf_torch.model.model import Model
from textclf_torch.model.predictions import Predictions
from textclf_torch.report.records import OperatingPoint, Thresholds

_LISTED = 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
# The curve's thresholds are closest near 0.5, and reach log-odds of 30 for Naive Bayes.
_GRID = np.unique([0, *_LISTED, *expit(np.sinh(np.linspace(-4.1, 4.1, 800)))])


class ThresholdCounts:
    """Counts for the label that has the threshold, or for all labels of a multilabel model pooled.

    A binary model may not know its positive class until the rows are scored, so both are counted.
    """

    def __init__(self, model: Model) -> None:
        self.model, own = model, model.threshold_label
        counted = [own] if own is not None or model.labels.multilabel else []
        # For each label: the hits, answers and flagged rows at each threshold of the grid, and in a
        # last column under the model's own rule. The label None stands for all of them.
        self._counts = {
            label: np.zeros((3, len(_GRID) + 1), np.int64)
            for label in counted or ([0, 1] if model.labels.binary else [])
        }

    def update(self, gold: np.ndarray, answers: Predictions) -> None:
        n_labels = len(self.model.labels)
        for label, counts in self._counts.items():
            columns = slice(n_labels) if label is None else [label]
            truth, given = (
                indicator(one, n_labels)[:, columns].astype(bool) for one in (gold, answers.decided)
            )
            scores = answers.probabilities[:, columns]
            counts[:, :-1] += [_reaching(one) for one in (scores[truth], scores, scores.max(1))]
            counts[:, -1] += (truth & given).sum(), given.sum(), given.any(1).sum()

    def result(self, evaluation: Evaluation) -> Thresholds | None:
        """Return None if the model has no threshold to move, or no test row has its label."""
        if not self._counts:
            return None
        names, label = self.model.labels.names, next(iter(self._counts))
        if len(self._counts) > 1 and evaluation.positive is not None:
            label = names.index(evaluation.positive)
        classes = evaluation.per_class if label is None else [evaluation.per_class[label]]
        if not (support := sum(one.support for one in classes)):
            return None
        in_use = self.model.thresholds or dict.fromkeys(names, 0.5)
        levels = set(in_use.values()) if label is None else {in_use[names[label]]}
        level = levels.pop() if len(levels) == 1 else None
        *grid, own = (
            OperatingPoint(at, hits / n if n else None, hits / support, rows / evaluation.rows)
            for at, (hits, n, rows) in zip(
                [*_GRID.tolist(), level], self._counts[label].T.tolist(), strict=True
            )
        )
        grid = [one for one in grid if one.precision is not None]
        curve = ((round(one.recall, 3), round(one.precision or 0, 3)) for one in reversed(grid))
        return Thresholds(
            label=None if label is None else names[label],
            own=None if level == NEVER else own,
            others=[one for one in grid if one.threshold in _LISTED and one.threshold != level],
            curve=[point for point in dict.fromkeys(curve) if point != (0, 0)],
            abstains=self.model.decision.min_confidence is not None,
        )


def _reaching(probabilities: np.ndarray) -> np.ndarray:
    """Return how many of the probabilities reach each threshold of the grid."""
    return probabilities.size - np.searchsorted(np.sort(probabilities, axis=None), _GRID)
