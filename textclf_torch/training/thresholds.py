"""Thresholds: given, or chosen from the probabilities of held-out rows."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from textclf_torch._core.labels import LabelSet, indicator
from textclf_torch._core.settings import Settings
from textclf_torch._core.validation import argument
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.evaluation.coverage import confidence_of
from textclf_torch.inference.decision import Decision
from textclf_torch.models.kinds import kind_of

_GRID = np.linspace(-8, 4, 241)
# A label with this many held-out examples trusts its own threshold and the shared one equally.
_TRUST = 10


class HeldOut(NamedTuple):
    """(n, labels) probabilities from a model that never saw the rows; targets; weights."""

    probabilities: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Thresholding:
    """What `positive`, `threshold` and the targets ask for, checked before any fit."""

    def __init__(self, settings: Settings, labels: LabelSet) -> None:
        self.settings, self.labels = settings, labels
        self.has_target = (settings.target_precision, settings.target_recall) != (None, None)
        self.asked = self.has_target or settings.threshold is not None
        self.positive = 1 if len(labels) == 2 and not labels.multilabel else None
        if settings.positive is not None:
            if len(labels) != 2 and not self.asked:
                raise InputError("`positive` needs a threshold or a target. Give one.")
            self.positive = labels.index(settings.positive, "`positive`")
        elif self.asked and self.positive is None and not labels.multilabel:
            raise InputError(
                f"With {len(labels)} classes, a threshold or a target needs its class. "
                f"Add it, as in {argument('positive', labels.names[0])}."
            )
        self.tunes_f1 = labels.multilabel and not (self.asked and self.positive is None)
        if (
            settings.metric != Settings.metric
            and kind_of(settings).method != "search"
            and not self.tunes_f1
        ):
            raise InputError('`metric` needs `model="auto"`, or multilabel thresholds to tune.')
        self.needs_held_out = self.has_target or self.tunes_f1

    def apply(self, decision: Decision, held_out: HeldOut | None) -> Decision:
        """Add the thresholds. With no held-out rows, those left to tune are 0.5."""
        if not self.labels.multilabel:
            if self.positive is None or not self.asked:
                return replace(decision, positive=self.positive)
            thresholds = np.array([self._asked_for(self.positive, held_out)])
            return replace(decision, thresholds=thresholds, positive=self.positive)
        thresholds = np.full(len(self.labels), 0.5)
        if self.tunes_f1 and held_out:
            thresholds = thresholds_for_f1(*held_out, self.settings)
        if self.asked:
            for label in range(len(self.labels)) if self.positive is None else [self.positive]:
                thresholds[label] = self._asked_for(label, held_out)
        return replace(decision, thresholds=thresholds)

    def _asked_for(self, label: int, held_out: HeldOut | None) -> float:
        settings = self.settings
        if settings.threshold is not None:
            return float(settings.threshold)
        assert held_out is not None
        gold = indicator(held_out.targets, len(self.labels))[:, label]
        if not gold.any():
            raise InputError(
                f'No validation row has the label "{self.labels.names[label]}", '
                "so no threshold can be tuned for it."
            )
        return threshold_for_target(
            held_out.probabilities[:, label],
            gold,
            held_out.weights,
            precision=settings.target_precision,
            recall=settings.target_recall,
        )


def confidence_for_accuracy(decision: Decision, held_out: HeldOut, accuracy: float) -> float:
    """Return the lowest confidence from which the answers reach an accuracy.

    An answer of several labels is right if all of them are.
    """
    probabilities, targets, weights = held_out
    decided = decision.decide(probabilities)
    right = (decided == targets).reshape(len(targets), -1).all(1)
    confidence = confidence_of(decided, probabilities)
    return threshold_for_target(
        confidence, right, weights, precision=accuracy, recall=None, setting="target_accuracy"
    )


def threshold_for_target(
    probabilities: np.ndarray,
    gold: np.ndarray,
    weights: np.ndarray,
    *,
    precision: float | None,
    recall: float | None,
    setting: str = "target_precision",
) -> float:
    """Return the lowest threshold that reaches `precision`, or the highest that reaches `recall`.

    The arrays are (n,), for one label.
    """
    order = np.argsort(-probabilities, kind="stable")
    ranked = probabilities[order]
    # A threshold cannot part equal probabilities.
    ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    hits = (gold * weights)[order].cumsum()[ends]
    if recall is not None:
        return float(ranked[ends[np.argmax(hits >= recall * hits[-1])]])
    assert precision is not None
    precisions = hits / weights[order].cumsum()[ends]
    if precisions.max() < precision:
        warnings.warn(
            f"No threshold reaches `{setting}={precision}` on held-out rows; "
            f"the best, which is used, gives {precisions.max():.3f}.",
            DataWarning,
            stacklevel=2,
        )
    # Of the thresholds that find the same examples, the highest makes the fewest false alarms.
    reaching = precisions >= min(precision, precisions.max())
    return float(ranked[ends[np.argmax(np.where(reaching, hits, -1))]])


def thresholds_for_f1(
    probabilities: np.ndarray, gold: np.ndarray, weights: np.ndarray, settings: Settings
) -> np.ndarray:
    """Return a threshold per label, (k,), from (n, k) probabilities and gold labels.

    Each label's best threshold for its own F1 is drawn towards one shared threshold, the more
    the rarer the label. The shared one is best for macro-F1 if that is the metric, and otherwise
    for the mean of micro- and macro-F1. With micro-F1 as the metric, all labels share one.

    Rare labels' held-out scores call for too high a threshold: lowering the shared one trades a
    little micro-F1 for more macro-F1 on new rows. `auto` goes half as far as an aim of macro-F1.
    """
    n_labels, n_bins = gold.shape[1], len(_GRID) + 1

    def reaching(cells: np.ndarray) -> np.ndarray:
        """Return the weight of these cells that reaches each point of the grid, (k, points)."""
        rows, labels = np.divmod(np.flatnonzero(cells), n_labels)
        steps = (logit(probabilities[rows, labels]) - _GRID[0]) / (_GRID[1] - _GRID[0])
        bins = (steps + 1).clip(0, len(_GRID)).astype(np.int64) + labels * n_bins
        histogram = np.bincount(bins, weights[rows], n_labels * n_bins).reshape(n_labels, n_bins)
        return histogram[:, ::-1].cumsum(1)[:, ::-1]

    # With many labels, most probabilities lie below the grid.
    given = reaching(probabilities >= expit(_GRID[0]))[:, 1:]
    support, hits = np.split(reaching(gold), [1], axis=1)
    f1 = 2 * hits / np.maximum(given + support, 1e-300)
    micro = 2 * hits.sum(0) / np.maximum(given.sum(0) + support.sum(), 1e-300)
    if settings.metric == "micro_f1":
        return expit(_peak(micro[None])).repeat(n_labels)
    for_macro = settings.metric == "macro_f1"
    shared = _peak((f1.mean(0) + (not for_macro) * micro)[None])
    shared -= 1.0 if for_macro else 0.5 if kind_of(settings).method == "search" else 0.0
    # A heavy row is still one example.
    examples = gold.sum(0)
    trust = examples / (examples + _TRUST) * f1.any(1)
    return expit(trust * _peak(f1) + (1 - trust) * shared)


def _peak(curves: np.ndarray) -> np.ndarray:
    """Return where on the grid each row is highest, once smoothed; on a plateau, its middle."""
    kernel = np.exp(-0.5 * ((_GRID[:, None] - _GRID) / 0.25) ** 2)
    smooth = curves @ (kernel / kernel.sum(0))
    top = smooth >= smooth.max(1, keepdims=True) - 1e-9
    return (top * _GRID).sum(1) / top.sum(1)
