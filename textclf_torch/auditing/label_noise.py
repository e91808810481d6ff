"""Decide which training labels are likely wrong, from out-of-fold probabilities.

A label is "disputed" if the model prefers another. Most disputes are the model's own mistakes, so a
label counts as "likely wrong" only if label noise explains the dispute much better.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, logit

from textclf_torch.auditing.cross_validator import FEW_ROWS, break_even, class_sizes

# A label is "likely wrong" if its chance of being noise is at least this.
_LIKELY = 0.8
# A model with noise must beat the model without it in a likelihood-ratio test at 1% or less. These
# are the critical values for one noise rate (single-label) and for two (multilabel).
_EVIDENCE = 5.41
_EVIDENCE_FOR_TWO = 9.21
# The bounds of the logarithm of a noise rate.
_LOG_NOISE = -14, float(np.log(0.5))
_BINS_PER_LOGIT = 20
# The noise rate is fitted on a sample of rows that has at most about this many probabilities.
_MAX_CELLS = 1_000_000
# This is added to probabilities before a logarithm or a division.
TINY = 1e-12
# The exponential of log-odds beyond this would leave float32's normal range.
_MAX_LOG_ODDS = 80


class _Disputes(NamedTuple):
    """Whether the model disagrees with each row's labels. Each array has an entry for each row.

    `label` is the likeliest class, and `probability` is the model's probability of the given class.
    For a multilabel row, `label` is the one that the model most wants to add or remove, and
    `probability` is p if the row has that label, or 1 - p if not. `judged` is False if the given
    class, or the disputed label of a multilabel row, has fewer than FEW_ROWS rows.
    """

    label: np.ndarray
    probability: np.ndarray
    disputed: np.ndarray
    judged: np.ndarray


class DisputeRule:
    """Decides which given labels the model disputes.

    Build the rule from all rows, which fixes the class sizes and the multilabel thresholds. `apply`
    then judges any subset, such as one fold, by the same standard.
    """

    def __init__(self, targets: np.ndarray, probabilities: np.ndarray) -> None:
        self.sizes = class_sizes(targets, probabilities.shape[1])
        # Multilabel models often predict too few labels at 0.5. So a label is disputed only if its
        # probability is on the wrong side of both 0.5 and the break-even threshold.
        even = break_even(targets, probabilities) if targets.ndim == 2 else 0.5
        self.low, self.high = sorted((even, 0.5))

    def apply(self, targets: np.ndarray, probabilities: np.ndarray) -> _Disputes:
        every = np.arange(len(targets))
        if targets.ndim == 1:
            chance = probabilities[every, targets]
            judged = self.sizes[targets] >= FEW_ROWS
            return _Disputes(probabilities.argmax(1), chance, chance < probabilities.max(1), judged)
        as_given = np.where(targets, probabilities, 1 - probabilities)
        disputed = self.disputed_labels(targets, probabilities)
        rare = self.sizes < FEW_ROWS
        # Prefer a disputed label that has enough rows to one that is too rare to learn.
        worst = (as_given + np.where(disputed, rare, 2)).argmin(1)
        judged = ~(rare[worst] & disputed[every, worst])
        return _Disputes(worst, as_given[every, worst], disputed[every, worst], judged)

    def disputed_labels(self, targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return a mask, shape (rows, labels), of the labels that the model would add or remove."""
        return np.where(targets, probabilities < self.low, probabilities > self.high)


def likely_wrong(targets: np.ndarray, probabilities: np.ndarray, rule: DisputeRule) -> np.ndarray:
    """Return a mask of the rows whose label looks wrong, and not merely hard for the model."""
    disputes = rule.apply(targets, probabilities)
    if targets.ndim == 2:
        return _explained_by_flips(targets, probabilities, disputes, rule.sizes)
    noisy = _explained_by_noise(targets, probabilities, disputes, rule.sizes)
    return noisy | _far_from_any_border(targets, probabilities, disputes, rule.sizes)


def _far_from_any_border(
    targets: np.ndarray, probabilities: np.ndarray, disputes: _Disputes, sizes: np.ndarray
) -> np.ndarray:
    """Return a mask of the disputed rows that lie far from the decision boundary.

    A row's margin is ln(P(given class) / P(likeliest other class)). A disputed row is far if its
    margin is below -m / 2, where m is the median margin of the undisputed rows. A model's own
    mistakes lie mostly near the boundary, so we mark the far rows only if they are at least 80% of
    the disputed rows.

    This catches wrong labels in well-separated classes, where `_explained_by_noise` fails because a
    higher softmax temperature fits the labels as well as noise does.
    """
    disputed = disputes.disputed & disputes.judged
    if not disputed.any() or disputes.disputed.all():
        return np.zeros_like(disputed)
    second, first = np.partition(probabilities, -2)[:, -2:].T
    rival: Any = np.where(disputes.disputed, first, second)
    lead = np.log((disputes.probability + TINY) / (rival + TINY))
    far = disputed & (-lead > np.median(lead[~disputes.disputed]) / 2)
    # If a third of a class's rows are disputed, the model has failed to learn that class.
    far &= (np.bincount(targets[disputed], minlength=len(sizes)) < sizes / 3)[targets]
    return far & (far.sum() >= _LIKELY * disputed.sum())


def _explained_by_noise(
    targets: np.ndarray, probabilities: np.ndarray, disputes: _Disputes, sizes: np.ndarray
) -> np.ndarray:
    """Return a mask of the disputed single-label rows that are probably random label noise.

    We model a given label as P(label) = (1 - e) p_T(label) + e q(label), where p_T is the model's
    distribution at temperature T, and q is uniform. The noise rate e and T are fitted by maximum
    likelihood. Unless e is significantly above 0, no row is marked.
    """
    n_rows, n_labels = probabilities.shape
    judged = disputes.judged
    sample = np.flatnonzero(judged)[:: n_rows * n_labels // _MAX_CELLS + 1]
    if not len(sample):
        return judged
    lifts = _lifts(targets[sample], probabilities[sample])

    def loss(lift: np.ndarray, noise: float) -> float:
        return -float(np.log((1 - noise) * lift + noise + TINY).sum())

    def best_noise(log_temperature: float) -> tuple[float, float]:
        lift = lifts(log_temperature)
        log_noise, lowest = _minimum(lambda value: loss(lift, np.exp(value)), *_LOG_NOISE)
        return float(np.exp(log_noise)), lowest

    clean = _minimum(lambda value: loss(lifts(value), 0), -1.5, 4)[1]
    log_temperature, noisy = _minimum(lambda value: best_noise(value)[1], -1.5, 4)
    if 2 * (clean - noisy) < _EVIDENCE:
        return np.zeros(n_rows, bool)
    noise = best_noise(log_temperature)[0]
    likely = disputes.disputed & judged
    candidates = np.flatnonzero(likely)
    lift = _lifts(targets[candidates], probabilities[candidates])(log_temperature)
    # Correct for class size, so that rows do not look like noise just for being in a small class.
    lift /= np.minimum(sizes[targets[candidates]] * n_labels / n_rows, 1)
    likely[candidates] = noise / ((1 - noise) * lift + noise) >= _LIKELY
    return likely


def _lifts(targets: np.ndarray, probabilities: np.ndarray) -> Callable[[float], np.ndarray]:
    """Return a function that maps ln T to each row's p_T(label) / q(label), shape (n,).

    That ratio says how much likelier the model, at temperature T, finds the given label than a
    uniform guess q does.
    """
    logs = np.log(probabilities.clip(TINY))
    logs = (logs - logs.max(1, keepdims=True)).astype(np.float32)

    def at(log_temperature: float) -> np.ndarray:
        odds = np.exp((logs * float(np.exp(-log_temperature))).clip(-_MAX_LOG_ODDS))
        return odds[np.arange(len(targets)), targets] / odds.sum(1, np.float64) * logs.shape[1]

    return at


def _explained_by_flips(
    targets: np.ndarray, probabilities: np.ndarray, disputes: _Disputes, sizes: np.ndarray
) -> np.ndarray:
    """Return a mask of the multilabel rows whose most disputed label is probably noise.

    We assume that a label with predicted probability p truly applies with probability sigmoid(a *
    logit(p) + b), and that noise adds labels at one rate and drops them at another. The two rates,
    a and b are fitted by maximum likelihood. Unless the rates are significantly above 0, no row is
    marked.
    """
    likely = disputes.disputed & disputes.judged
    judged = sizes >= FEW_ROWS
    if not likely.any():
        return likely
    # The (row, label) cells are counted by their given value and their rounded log-odds, so that
    # more rows do not slow the fit.
    steps = np.rint(_BINS_PER_LOGIT * logit(probabilities[:, judged].clip(TINY, 1 - TINY)))
    steps = steps.astype(np.int32)
    cells, counts = np.unique(2 * steps + targets[:, judged], return_counts=True)

    def chances(params: Any, log_odds: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Return P(`observed` and not flipped by noise) and P(`observed` and flipped), stacked."""
        applies = expit(params[0] * log_odds + params[1])
        added, dropped = np.exp(params[2:])
        present = applies * (1 - dropped), (1 - applies) * added
        absent = (1 - applies) * (1 - added), applies * dropped
        return np.where(observed, present, absent)

    def loss(params: Any) -> float:
        likelihoods = chances(params, cells // 2 / _BINS_PER_LOGIT, cells % 2).sum(0)
        return -float(counts @ np.log(likelihoods + TINY))

    bounds = [(0.01, 8), (-8, 8), _LOG_NOISE, _LOG_NOISE]
    clean = minimize(lambda params: loss([*params, -np.inf, -np.inf]), [1, 0], bounds=bounds[:2])
    noisy = minimize(loss, [*clean.x, -7, -4], bounds=bounds)
    if 2 * (clean.fun - noisy.fun) < _EVIDENCE_FOR_TWO:
        return np.zeros_like(likely)
    worst = np.arange(len(targets)), disputes.label
    log_odds = logit(probabilities[worst].clip(TINY, 1 - TINY))
    right, wrong = chances(noisy.x, log_odds, targets[worst])
    return likely & (wrong >= _LIKELY * (right + wrong))


def _minimum(function: Callable[[float], float], low: float, high: float) -> tuple[float, float]:
    """Minimise a function between two bounds, and return the best argument and its value."""
    result = minimize_scalar(
        function, bounds=(low, high), method="bounded", options={"xatol": 0.01}
    )
    return float(result.x), float(result.fun)
