"""The held-out score at an eighth, a quarter, half and all of the training rows."""

from contextlib import suppress
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Literal

import numpy as np

from textclf_torch.auditing.cross_validator import CrossValidator, Estimate, Outcomes, likeliest
from textclf_torch.data.splits import Split
from textclf_torch.errors import InputError
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.model.model import Model
from textclf_torch.training.out_of_fold import Fold, scored_splits
from textclf_torch.training.rows import LabelledRows

_DIVISORS = (8, 4, 2, 1)
_MIN_ROWS = 10
# More held-out rows than this would narrow the intervals by too little to pay for their fits.
_ENOUGH_HELD = 4000
_WORTH_HAVING = 0.01

Verdict = Literal["likely", "unlikely", "unclear"]


@dataclass(frozen=True)
class LearningCurve:
    """`points` are (training rows, score). `gain` is the rise from the last doubling of rows."""

    points: list[tuple[int, Estimate]]
    gain: Estimate

    @property
    def more_labels_pay(self) -> Verdict:
        if self.gain.interval.low > 0 and self.gain.value >= _WORTH_HAVING:
            return "likely"
        return "unlikely" if self.gain.interval.high < 2 * _WORTH_HAVING else "unclear"


def learning_curve(rows: LabelledRows, validator: CrossValidator) -> LearningCurve | None:
    """Return the curve, or None if half of the rows are too few to fit."""
    if len(rows) < 4 * _MIN_ROWS:
        return None
    # With times, start from the last split, which has the most training rows.
    splits = scored_splits(rows, validator.splits(rows))[:: 1 if rows.times is None else -1]
    if not splits:
        return None
    splits = splits[: np.searchsorted(np.cumsum([len(s.held) for s in splits]), _ENOUGH_HELD) + 1]
    random = np.random.default_rng(validator.seed)
    shuffled = [Split(train[random.permutation(len(train))], held) for train, held in splits]
    sizes, outcomes = {}, {}
    for divisor in _DIVISORS:
        parts = [Split(np.sort(train[: len(train) // divisor]), held) for train, held in shuffled]
        if min(len(part.train) for part in parts) < _MIN_ROWS:
            continue
        # A part may have no term within the frequency limits, though all the rows have some.
        with suppress(InputError):
            each = map(_outcomes, validator.folds(rows, parts, "the learning curve"))
            outcomes[divisor] = Outcomes(*map(np.concatenate, zip(*each, strict=True)))
            sizes[divisor] = round(fmean(len(part.train) for part in parts))
    if not outcomes.keys() >= {1, 2}:
        return None
    points = [(sizes[one], outcomes[one].estimate(validator.confidence)) for one in outcomes]
    return LearningCurve(points, _gain(outcomes[2], outcomes[1], validator.confidence))


def _outcomes(fold: Fold[Model]) -> Outcomes:
    probabilities = fold.fitted.probabilities(fold.held.inputs)
    return Outcomes.of_rows(fold.held, likeliest(fold.held.targets, probabilities))


def _gain(before: Outcomes, after: Outcomes, confidence: float) -> Estimate:
    """Return the paired difference. An imaginary gain and loss keep its variance above 0."""
    variance = ((after.influence - before.influence) ** 2).sum() + 2 / len(after.hits) ** 2
    gain, half = after.score - before.score, NormalDist().inv_cdf((1 + confidence) / 2)
    half *= float(variance) ** 0.5
    return Estimate(gain, Interval(gain - half, gain + half))
