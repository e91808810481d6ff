"""Count the test precision and recall of other thresholds, and choose some to recommend."""

import numpy as np
from scipy.special import expit

from textclf_torch._core.labels import indicator
from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.coverage import NEVER
from textclf_torch.evaluation.intervals import wilson
from textclf_torch.model.decision import Predictions
from textclf_torch.model.model import Model
from textclf_torch.model.run_result import OperatingPoint, ThresholdAdvice, Thresholds

# The thresholds that the report's table lists.
_ROUND_THRESHOLDS = 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
# The thresholds that can be recommended, which are short enough to type.
_SHORT_THRESHOLDS = {n / 1000 for n in (*range(1, 100), *range(100, 990, 10), *range(990, 1000))}
# The thresholds of the precision-recall curve. They are densest near 0.5, and reach log-odds of
# ±30, because Naive Bayes gives such extreme probabilities.
_GRID = np.unique([0, *_SHORT_THRESHOLDS, *expit(np.sinh(np.linspace(-4.1, 4.1, 800)))])
# This confidence level gives Wilson's interval a margin of one standard error, as in training.
_ONE_STANDARD_ERROR = 0.6827
_RECALL_TARGET = 0.9
_PRECISION_TARGETS = 0.99, 0.95, 0.9


class ThresholdCounts:
    """Counts what precision and recall other thresholds would give, in constant memory.

    The counts are for `model.threshold_label`, the one label that the threshold applies to. If
    there is no such label, a multilabel model pools the counts of all its labels. A binary model
    then counts both classes, because its positive class is chosen only when the rows are scored.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        # Each entry is the position of a label, or None for all labels pooled.
        labels: list[int | None] = []
        if model.threshold_label is not None or model.labels.multilabel:
            labels = [model.threshold_label]
        elif model.labels.binary:
            labels = [0, 1]
        # The three rows count true positives, predicted labels, and test rows with any prediction.
        # There is a column for each threshold of the grid, and a last one for the model's own rule.
        self._counts = {label: np.zeros((3, len(_GRID) + 1), np.int64) for label in labels}

    def update(self, gold: np.ndarray, answers: Predictions) -> None:
        """Add a batch. `gold` has its true labels, as class indices or an indicator matrix."""
        n_labels = len(self._model.labels)
        for label, counts in self._counts.items():
            columns = slice(n_labels) if label is None else [label]
            truth = indicator(gold, n_labels)[:, columns].astype(bool)
            given = indicator(answers.decided, n_labels)[:, columns].astype(bool)
            scores = answers.probabilities[:, columns]
            counts[:, :-1] += _reaching(scores[truth]), _reaching(scores), _reaching(scores.max(1))
            counts[:, -1] += (truth & given).sum(), given.sum(), given.any(1).sum()

    def result(self, evaluation: Evaluation) -> Thresholds | None:
        """Return the scores at each threshold, for the report.

        Return None if the model has no threshold to move, or if no test row has the counted label.
        """
        if not self._counts:
            return None
        names = self._model.labels.names
        label = next(iter(self._counts))
        if len(self._counts) > 1 and evaluation.positive is not None:
            label = names.index(evaluation.positive)
        classes = evaluation.per_class if label is None else [evaluation.per_class[label]]
        support = sum(scores.support for scores in classes)
        if not support:
            return None

        def point_at(threshold: float | None, counts: list[int]) -> OperatingPoint:
            hits, predicted, flagged = counts
            precision = hits / predicted if predicted else None
            return OperatingPoint(
                threshold, precision, hits / support, flagged / evaluation.rows, predicted - hits
            )

        *grid_counts, model_counts = self._counts[label].T.tolist()
        grid = map(point_at, _GRID.tolist(), grid_counts)
        points = [point for point in grid if point.precision is not None]
        curve = [(round(point.recall, 3), round(point.precision or 0, 3)) for point in points]
        listed = [point for point in points if point.threshold in _ROUND_THRESHOLDS]
        threshold = self._threshold_in_use(label)
        return Thresholds(
            label=None if label is None else names[label],
            in_use=None if threshold == NEVER else point_at(threshold, model_counts),
            others=[point for point in listed if point.threshold != threshold],
            curve=[pair for pair in dict.fromkeys(reversed(curve)) if pair != (0, 0)],
            abstains=self._model.decision.min_confidence is not None,
            advice=[] if label is None else _advice(points, support, evaluation.rows),
        )

    def _threshold_in_use(self, label: int | None) -> float | None:
        """Return the model's threshold for a label, or None if the pooled labels have several."""
        names = self._model.labels.names
        thresholds = self._model.thresholds or dict.fromkeys(names, 0.5)
        if label is not None:
            return thresholds[names[label]]
        distinct = set(thresholds.values())
        return distinct.pop() if len(distinct) == 1 else None


def _advice(points: list[OperatingPoint], support: int, n_rows: int) -> list[ThresholdAdvice]:
    """Recommend a threshold that catches most of a label's rows, and one with few false alarms.

    `points` are in order of threshold. `support` counts the label's rows among the `n_rows`.
    """

    def supports(share: float | None, trials: float, target: float) -> bool:
        return (
            wilson(round((share or 0) * trials), round(trials), _ONE_STANDARD_ERROR).low >= target
        )

    # A threshold that flags every row is no use.
    points = [
        point for point in points if point.threshold in _SHORT_THRESHOLDS and point.flagged < 1
    ]
    advice = []
    if catching := [point for point in points if supports(point.recall, support, _RECALL_TARGET)]:
        advice.append(ThresholdAdvice("recall", _RECALL_TARGET, catching[-1]))
    for target in _PRECISION_TARGETS:
        precise = [p for p in points if supports(p.precision, p.flagged * n_rows, target)]
        if precise:
            best = max(precise, key=lambda point: (point.recall, point.precision))
            # A second threshold that flags the same rows as the first is not worth showing.
            if all(earlier.point.flagged != best.flagged for earlier in advice):
                advice.append(ThresholdAdvice("precision", target, best))
            break
    return advice


def _reaching(probabilities: np.ndarray) -> np.ndarray:
    """Return how many of the probabilities are at or above each threshold of the grid."""
    return probabilities.size - np.searchsorted(np.sort(probabilities, axis=None), _GRID)
