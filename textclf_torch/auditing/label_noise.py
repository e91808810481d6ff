"""Which labels out-of-fold probabilities dispute, and which of those are likely wrong."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, logit

from textclf_torch.auditing.cross_validator import FEW_ROWS, break_even, class_sizes

_LIKELY = 0.8
# Twice the gain in log-likelihood that data with no wrong label would reach 1% of the time.
_EVIDENCE = 5.41
# The same with two rates of noise, at most.
_EVIDENCE_FOR_TWO = 9.21
_LOG_NOISE = -14, float(np.log(0.5))
_STEPS = 20
_MAX_CELLS = 1_000_000
TINY = 1e-12
# Log-odds past this would leave float32's normal range.
_FAR = 80


class _Doubts(NamedTuple):
    """For each row: the label in doubt, and the chance that the row is right about it.

    A row is `judged` unless its disputed label has too few rows.
    """

    label: np.ndarray
    probability: np.ndarray
    disputed: np.ndarray
    judged: np.ndarray


class Doubting:
    """Disputes labels by one rule, which all the rows set, whichever of them it is applied to."""

    def __init__(self, targets: np.ndarray, probabilities: np.ndarray) -> None:
        self.sizes = class_sizes(targets, probabilities.shape[1])
        # A label must be on the wrong side of both: most models are shy of giving any label.
        even = break_even(targets, probabilities) if targets.ndim == 2 else 0.5
        self.low, self.high = sorted((even, 0.5))

    def of(self, targets: np.ndarray, probabilities: np.ndarray) -> _Doubts:
        every = np.arange(len(targets))
        if targets.ndim == 1:
            given, judged = probabilities[every, targets], self.sizes[targets] >= FEW_ROWS
            return _Doubts(probabilities.argmax(1), given, given < probabilities.max(1), judged)
        as_given = np.where(targets, probabilities, 1 - probabilities)
        disputed, rare = self.disputed_labels(targets, probabilities), self.sizes < FEW_ROWS
        # A label that could be judged goes before one that is only too rare to learn.
        worst = (as_given + np.where(disputed, rare, 2)).argmin(1)
        judged = ~(rare[worst] & disputed[every, worst])
        return _Doubts(worst, as_given[every, worst], disputed[every, worst], judged)

    def disputed_labels(self, targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return np.where(targets, probabilities < self.low, probabilities > self.high)


def likely_wrong(targets: np.ndarray, probabilities: np.ndarray, doubting: Doubting) -> np.ndarray:
    """Return whether each row's label is more than an ordinary mistake of the model, (n,)."""
    doubts, sizes = doubting.of(targets, probabilities), doubting.sizes
    evidence = targets, probabilities, doubts, sizes
    if targets.ndim == 2:
        return _explained_by_flips(*evidence)
    return _explained_by_noise(*evidence) | _far_from_any_border(*evidence)


def _far_from_any_border(
    targets: np.ndarray, probabilities: np.ndarray, doubts: _Doubts, sizes: np.ndarray
) -> np.ndarray:
    """Return the disputed rows that are no close calls, if nearly all disputed rows are such, (n,).

    Where classes lie far apart, a higher temperature mimics noise, and the likelihood cannot tell
    the two apart. But a model's own mistakes would be mostly close calls.
    """
    disputed = doubts.disputed & doubts.judged
    if not disputed.any() or doubts.disputed.all():
        return np.zeros_like(disputed)
    second, first = np.partition(probabilities, -2)[:, -2:].T
    rival: Any = np.where(doubts.disputed, first, second)
    lead = np.log((doubts.probability + TINY) / (rival + TINY))
    far = disputed & (-lead > np.median(lead[~doubts.disputed]) / 2)
    # A class that is often disputed is one that the model has not learnt.
    far &= (np.bincount(targets[disputed], minlength=len(sizes)) < sizes / 3)[targets]
    return far & (far.sum() >= _LIKELY * disputed.sum())


def _explained_by_noise(
    targets: np.ndarray, probabilities: np.ndarray, doubts: _Doubts, sizes: np.ndarray
) -> np.ndarray:
    """Return whether noise explains each row's label better than the model's doubt does, (n,).

    P(label) = (1 - e) p_T(label) + e q(label), where p_T is the model at temperature T, and q a
    label drawn blindly. e and T are fitted by maximum likelihood. Unless e is significantly above
    0, no row is marked.
    """
    (n_rows, n_labels), judged = probabilities.shape, doubts.judged
    sample = np.flatnonzero(judged)[:: n_rows * n_labels // _MAX_CELLS + 1]
    if not len(sample):
        return judged

    lifts = _lifts(targets[sample], probabilities[sample])

    def loss(lift: np.ndarray, noise: float) -> float:
        return -float(np.log((1 - noise) * lift + noise + TINY).sum())

    def best_noise(log_temperature: float) -> tuple[float, float]:
        lift = lifts(log_temperature)
        found = _minimum(lambda log_noise: loss(lift, np.exp(log_noise)), *_LOG_NOISE)
        return float(np.exp(found[0])), found[1]

    clean = _minimum(lambda value: loss(lifts(value), 0), -1.5, 4)[1]
    log_temperature, noisy = _minimum(lambda value: best_noise(value)[1], -1.5, 4)
    if 2 * (clean - noisy) < _EVIDENCE:
        return np.zeros(n_rows, bool)
    noise, likely = best_noise(log_temperature)[0], doubts.disputed & judged
    some = np.flatnonzero(likely)
    lift = _lifts(targets[some], probabilities[some])(log_temperature)
    # A small class's rows are not to be taken for noise just because it is small.
    lift /= np.minimum(sizes[targets[some]] * n_labels / n_rows, 1)
    likely[some] = noise / ((1 - noise) * lift + noise) >= _LIKELY
    return likely


def _lifts(given: np.ndarray, probabilities: np.ndarray) -> Callable[[float], np.ndarray]:
    """Return p_T(label) / q(label) as a function of ln T, shape (n,)."""
    logs = np.log(probabilities.clip(TINY))
    logs = (logs - logs.max(1, keepdims=True)).astype(np.float32)

    def at(log_temperature: float) -> np.ndarray:
        odds = np.exp((logs * float(np.exp(-log_temperature))).clip(-_FAR))
        return odds[np.arange(len(given)), given] / odds.sum(1, np.float64) * logs.shape[1]

    return at


def _explained_by_flips(
    targets: np.ndarray, probabilities: np.ndarray, doubts: _Doubts, sizes: np.ndarray
) -> np.ndarray:
    """The same for several labels a row, where noise adds a label at one rate and drops at another.

    A label truly applies with chance sigmoid(a * log-odds + b). All four numbers are fitted.
    """
    likely, judged = doubts.disputed & doubts.judged, sizes >= FEW_ROWS
    if not likely.any():
        return likely
    # Cells are counted by label and rounded log-odds, so that the fit takes no longer for more.
    steps = np.rint(_STEPS * logit(probabilities[:, judged].clip(TINY, 1 - TINY))).astype(np.int32)
    cells, counts = np.unique(2 * steps + targets[:, judged], return_counts=True)

    def chances(numbers: Any, log_odds: np.ndarray, given: np.ndarray) -> np.ndarray:
        """Return the chances that a cell is as given and right, and as given and wrong."""
        applies, (added, dropped) = expit(numbers[0] * log_odds + numbers[1]), np.exp(numbers[2:])
        present = applies * (1 - dropped), (1 - applies) * added
        return np.where(given, present, ((1 - applies) * (1 - added), applies * dropped))

    def loss(numbers: Any) -> float:
        return -float(
            counts @ np.log(chances(numbers, cells // 2 / _STEPS, cells % 2).sum(0) + TINY)
        )

    bounds = [(0.01, 8), (-8, 8), *[_LOG_NOISE] * 2]
    clean = minimize(lambda numbers: loss([*numbers, -np.inf, -np.inf]), [1, 0], bounds=bounds[:2])
    noisy = minimize(loss, [*clean.x, -7, -4], bounds=bounds)
    if 2 * (clean.fun - noisy.fun) < _EVIDENCE_FOR_TWO:
        return np.zeros_like(likely)
    worst = np.arange(len(targets)), doubts.label
    right, wrong = chances(
        noisy.x, logit(probabilities[worst].clip(TINY, 1 - TINY)), targets[worst]
    )
    return likely & (wrong >= _LIKELY * (right + wrong))


def _minimum(function: Callable[[float], float], low: float, high: float) -> tuple[float, float]:
    found = minimize_scalar(function, bounds=(low, high), method="bounded", options={"xatol": 0.01})
    return float(found.x), float(found.fun)
