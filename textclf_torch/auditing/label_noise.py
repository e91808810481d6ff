"""Find the labels that out-of-fold probabilities dispute, and decide which are likely wrong."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, logit

from textclf_torch.auditing.cross_validator import FEW_ROWS, break_even, class_sizes

_LIKELY = 0.8
# Critical values of the likelihood-ratio test at 1% or less, with one rate of noise and with two.
_EVIDENCE, _EVIDENCE_FOR_TWO = 5.41, 9.21
_LOG_NOISE = -14, float(np.log(0.5))
_BINS_PER_LOGIT = 20
_MAX_CELLS = 1_000_000
TINY = 1e-12
# Log-odds past this would leave float32's normal range.
_MAX_LOG_ODDS = 80


class _Disputes(NamedTuple):
    """For each row: the `label` to add or remove, and the `probability` that the row is right now.

    A row is `judged` unless its disputed label has too few rows.
    """

    label: np.ndarray
    probability: np.ndarray
    disputed: np.ndarray
    judged: np.ndarray


class DisputeRule:
    """Decides which labels are disputed. It is fitted on all rows, and applies to any subset."""

    def __init__(self, targets: np.ndarray, probabilities: np.ndarray) -> None:
        self.sizes = class_sizes(targets, probabilities.shape[1])
        # Most models predict too few labels, so a dispute must pass both this threshold and 0.5.
        even = break_even(targets, probabilities) if targets.ndim == 2 else 0.5
        self.low, self.high = sorted((even, 0.5))

    def apply(self, targets: np.ndarray, probabilities: np.ndarray) -> _Disputes:
        every = np.arange(len(targets))
        if targets.ndim == 1:
            chance, judged = probabilities[every, targets], self.sizes[targets] >= FEW_ROWS
            return _Disputes(probabilities.argmax(1), chance, chance < probabilities.max(1), judged)
        as_given = np.where(targets, probabilities, 1 - probabilities)
        disputed, rare = self.disputed_labels(targets, probabilities), self.sizes < FEW_ROWS
        # Prefer a disputed label that has enough rows to one that is too rare to learn.
        worst = (as_given + np.where(disputed, rare, 2)).argmin(1)
        judged = ~(rare[worst] & disputed[every, worst])
        return _Disputes(worst, as_given[every, worst], disputed[every, worst], judged)

    def disputed_labels(self, targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return np.where(targets, probabilities < self.low, probabilities > self.high)


def likely_wrong(targets: np.ndarray, probabilities: np.ndarray, rule: DisputeRule) -> np.ndarray:
    """Return whether each row's label looks wrong, and not just hard for the model, (n,)."""
    disputes, sizes = rule.apply(targets, probabilities), rule.sizes
    evidence = targets, probabilities, disputes, sizes
    if targets.ndim == 2:
        return _explained_by_flips(*evidence)
    return _explained_by_noise(*evidence) | _far_from_any_border(*evidence)


def _far_from_any_border(
    targets: np.ndarray, probabilities: np.ndarray, disputes: _Disputes, sizes: np.ndarray
) -> np.ndarray:
    """Mark the disputed rows that are far from a class border, if at least 80% of them are, (n,).

    Where classes lie far apart, a higher temperature mimics noise, and the likelihood cannot tell
    the two apart. But a model's own mistakes would be mostly close to a border.
    """
    disputed = disputes.disputed & disputes.judged
    if not disputed.any() or disputes.disputed.all():
        return np.zeros_like(disputed)
    second, first = np.partition(probabilities, -2)[:, -2:].T
    rival: Any = np.where(disputes.disputed, first, second)
    lead = np.log((disputes.probability + TINY) / (rival + TINY))
    far = disputed & (-lead > np.median(lead[~disputes.disputed]) / 2)
    # A class that is often disputed is one that the model has not learnt.
    far &= (np.bincount(targets[disputed], minlength=len(sizes)) < sizes / 3)[targets]
    return far & (far.sum() >= _LIKELY * disputed.sum())


def _explained_by_noise(
    targets: np.ndarray, probabilities: np.ndarray, disputes: _Disputes, sizes: np.ndarray
) -> np.ndarray:
    """Return whether noise explains each row's label better than the model's uncertainty, (n,).

    P(label) = (1 - e) p_T(label) + e q(label), where p_T is the model at temperature T, and q is
    uniform. The noise rate e and T are fitted by maximum likelihood. Unless e is significantly
    above 0, no row is marked.
    """
    (n_rows, n_labels), judged = probabilities.shape, disputes.judged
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
    noise, likely = best_noise(log_temperature)[0], disputes.disputed & judged
    some = np.flatnonzero(likely)
    lift = _lifts(targets[some], probabilities[some])(log_temperature)
    # Correct for class size, so that rows do not look like noise just for being in a small class.
    lift /= np.minimum(sizes[targets[some]] * n_labels / n_rows, 1)
    likely[some] = noise / ((1 - noise) * lift + noise) >= _LIKELY
    return likely


def _lifts(targets: np.ndarray, probabilities: np.ndarray) -> Callable[[float], np.ndarray]:
    """Return p_T(label) / q(label) as a function of ln T, shape (n,)."""
    logs = np.log(probabilities.clip(TINY))
    logs = (logs - logs.max(1, keepdims=True)).astype(np.float32)

    def at(log_temperature: float) -> np.ndarray:
        odds = np.exp((logs * float(np.exp(-log_temperature))).clip(-_MAX_LOG_ODDS))
        return odds[np.arange(len(targets)), targets] / odds.sum(1, np.float64) * logs.shape[1]

    return at


def _explained_by_flips(
    targets: np.ndarray, probabilities: np.ndarray, disputes: _Disputes, sizes: np.ndarray
) -> np.ndarray:
    """Like `_explained_by_noise` for multilabel rows, with separate rates of adding and dropping.

    A label truly applies with chance sigmoid(a * log-odds + b). The two rates, a and b are fitted.
    """
    likely, judged = disputes.disputed & disputes.judged, sizes >= FEW_ROWS
    if not likely.any():
        return likely
    # Cells are binned by target and rounded log-odds, so that more rows do not slow the fit.
    steps = np.rint(_BINS_PER_LOGIT * logit(probabilities[:, judged].clip(TINY, 1 - TINY))).astype(
        np.int32
    )
    cells, counts = np.unique(2 * steps + targets[:, judged], return_counts=True)

    def chances(params: Any, log_odds: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Return P(the observed value, and it is right) and P(that value, and it is wrong)."""
        applies, (added, dropped) = expit(params[0] * log_odds + params[1]), np.exp(params[2:])
        present = applies * (1 - dropped), (1 - applies) * added
        return np.where(observed, present, ((1 - applies) * (1 - added), applies * dropped))

    def loss(params: Any) -> float:
        likelihoods = chances(params, cells // 2 / _BINS_PER_LOGIT, cells % 2).sum(0)
        return -float(counts @ np.log(likelihoods + TINY))

    bounds = [(0.01, 8), (-8, 8), *[_LOG_NOISE] * 2]
    clean = minimize(lambda params: loss([*params, -np.inf, -np.inf]), [1, 0], bounds=bounds[:2])
    noisy = minimize(loss, [*clean.x, -7, -4], bounds=bounds)
    if 2 * (clean.fun - noisy.fun) < _EVIDENCE_FOR_TWO:
        return np.zeros_like(likely)
    worst = np.arange(len(targets)), disputes.label
    log_odds = logit(probabilities[worst].clip(TINY, 1 - TINY))
    right, wrong = chances(noisy.x, log_odds, targets[worst])
    return likely & (wrong >= _LIKELY * (right + wrong))


def _minimum(function: Callable[[float], float], low: float, high: float) -> tuple[float, float]:
    result = minimize_scalar(
        function, bounds=(low, high), method="bounded", options={"xatol": 0.01}
    )
    return float(result.x), float(result.fun)
