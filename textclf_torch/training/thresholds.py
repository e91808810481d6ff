"""Thresholds: given, or chosen from the probabilities of held-out rows."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from textclf_torch._core.formatting import listing, shorten
from textclf_torch._core.labels import LabelSet, evident_positive, indicator
from textclf_torch._core.validation import argument
from textclf_torch.errors import InputError
from textclf_torch.evaluation.coverage import NEVER, confidence_of
from textclf_torch.model.decision import Decision
from textclf_torch.settings.checks import refuse_conflicting_targets
from textclf_torch.settings.fit import FitSettings
from textclf_torch.settings.models import kind_of
from textclf_torch.training import margins

_GRID = np.linspace(-8, 4, 241)
# A label with this many held-out examples trusts its own threshold and the shared one equally.
_TRUST = 10
# With fewer held-out rows than this, no threshold is tuned for F1.
_LEAST_ROWS = 10
_LABELS_LISTED = 10


class HeldOut(NamedTuple):
    """(n, labels) probabilities from a model that never saw the rows; targets; weights."""

    probabilities: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Unsupported(NamedTuple):
    """A target that the held-out rows cannot support, and the best that they can.

    It is kept by not giving `labels` or, if there are none, by answering no row.
    """

    setting: str
    target: float
    best: float
    labels: list[str]

    def __str__(self) -> str:
        names = listing([f'"{shorten(name)}"' for name in self.labels], _LABELS_LISTED)
        outcome = f"never gives {names}" if self.labels else "answers no row"
        if for_any := " for any of them" * (len(self.labels) > 1):
            outcome = f"never gives these {len(self.labels):,} labels: {names}"
        return (
            f"The held-out rows cannot support {argument(self.setting, self.target)}, so the model "
            f"{outcome}. The best target that they support{for_any} is "
            f"{math.floor(100 * self.best) / 100:g}. Lower the target, or add rows."
        )


class Thresholding:
    """What `positive`, `threshold` and the targets ask for, checked before any fit.

    A fit that is `resumed` was checked when it began, perhaps by an earlier release's rules.
    """

    def __init__(self, settings: FitSettings, labels: LabelSet, resumed: bool = False) -> None:
        self.settings, self.labels = settings, labels
        self.has_target = (settings.target_precision, settings.target_recall) != (None, None)
        self.asked = self.has_target or settings.threshold is not None
        self.positive = evident_positive(labels.names) if labels.binary else None
        if not resumed:
            refuse_conflicting_targets(settings)
        if settings.positive is not None:
            if len(labels) != 2 and not self.asked:
                raise InputError("`positive` needs a threshold or a target. Give one.")
            self.positive = labels.index(settings.positive, "`positive`")
        elif self.asked and labels.binary and resumed:
            self.positive = 1
        elif self.asked and self.positive is None and not labels.multilabel:
            choices = [argument("positive", name) for name in labels.names[:2]]
            raise InputError(
                f"With these {len(labels)} classes, a threshold or a target needs its class. "
                f"Add it, as in {' or '.join(choices)}."
            )
        self.tunes_f1 = labels.multilabel and not (self.asked and self.positive is None)
        if (
            settings.metric != FitSettings.metric
            and kind_of(settings).method != "search"
            and not self.tunes_f1
        ):
            raise InputError('`metric` needs `model="auto"`, or multilabel thresholds to tune.')
        self.needs_held_out = self.has_target or self.tunes_f1

    def apply(
        self, decision: Decision, held_out: HeldOut | None
    ) -> tuple[Decision, list[Unsupported]]:
        """Add the thresholds, and where to abstain. With no held-out rows, a tag's is 0.5."""
        settings = self.settings
        unsupported: list[Unsupported] = []
        thresholds = np.full(len(self.labels), 0.5)
        if self.tunes_f1 and held_out:
            thresholds = thresholds_for_f1(*held_out, settings)
        chosen = list(range(len(self.labels))) if self.positive is None else [self.positive]
        if settings.threshold is not None:
            thresholds[chosen] = settings.threshold
        elif self.has_target:
            assert held_out is not None
            thresholds[chosen], unsupported = self._for_target(chosen, held_out)
        if self.labels.multilabel:
            decision = replace(decision, thresholds=thresholds)
        else:
            own = thresholds[chosen] if self.asked else None
            decision = replace(decision, thresholds=own, positive=self.positive)
        if settings.target_accuracy is not None:
            assert held_out is not None
            least, best = _confidence_for(decision, held_out, settings.target_accuracy)
            decision = replace(decision, min_confidence=least)
            if least is None:
                unsupported.append(
                    Unsupported("target_accuracy", settings.target_accuracy, best, [])
                )
        if any(not one.labels for one in unsupported):
            decision = replace(decision, min_confidence=NEVER)
        return decision, unsupported

    def _for_target(
        self, labels: list[int], held_out: HeldOut
    ) -> tuple[list[float], list[Unsupported]]:
        """Return the thresholds of some labels, under a target for precision or for recall."""
        probabilities, targets, weights = held_out
        gold, precision = indicator(targets, len(self.labels)), self.settings.target_precision
        target = self.settings.target_recall if precision is None else precision
        assert target is not None
        choose = margins.for_recall if precision is None else margins.for_precision
        choices = {
            one: choose(probabilities[:, one], gold[:, one], weights, target) for one in labels
        }
        short = [label for label, choice in choices.items() if choice.threshold is None]
        otherwise, unsupported = NEVER, []
        if short and precision is not None:
            best, names = max(choices[one].best for one in short), self.labels.names
            unsupported = [Unsupported("target_precision", target, best, [names[n] for n in short])]
        elif short:
            # A label that is never given has no recall. So those with too few rows share a
            # threshold, tuned on their rows together or, if those are too few as well, on all.
            for pool in short, labels:
                cells = probabilities[:, pool].ravel(), gold[:, pool].ravel()
                shared, best = margins.for_recall(*cells, weights.repeat(len(pool)), target)
                if shared is not None:
                    break
            otherwise = 0.5 if shared is None else shared
            unsupported = [Unsupported("target_recall", target, best, [])] * (shared is None)
        found = (choice.threshold for choice in choices.values())
        return [otherwise if one is None else one for one in found], unsupported


def _confidence_for(decision: Decision, held_out: HeldOut, accuracy: float) -> margins.Choice:
    """Return the confidence from which the answers support an accuracy. Tags must all be right."""
    probabilities, targets, weights = held_out
    decided = decision.decide(probabilities)
    right = (decided == targets).reshape(len(targets), -1).all(1)
    return margins.for_precision(confidence_of(decided, probabilities), right, weights, accuracy)


def thresholds_for_f1(
    probabilities: np.ndarray, gold: np.ndarray, weights: np.ndarray, settings: FitSettings
) -> np.ndarray:
    """Return a threshold per label, (k,), from (n, k) probabilities and gold labels.

    Each label's best threshold for its own F1 is drawn towards one shared threshold, the more
    the rarer the label. The shared one is best for macro-F1 if that is the metric, and otherwise
    for the mean of micro- and macro-F1. With micro-F1 as the metric, all labels share one.

    Rare labels' held-out scores call for too high a threshold: lowering the shared one trades a
    little micro-F1 for more macro-F1 on new rows. `auto` goes half as far as an aim of macro-F1.
    """
    n_labels, n_bins = gold.shape[1], len(_GRID) + 1
    examples, is_blend = gold.sum(0), kind_of(settings).method == "search"
    if len(gold) < _LEAST_ROWS or (is_blend and not (examples > 1).any()):
        # The folds learned next to nothing, and to tune on that would have every label given.
        return np.full(n_labels, 0.5)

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
    shared -= 1.0 if for_macro else 0.5 if is_blend else 0.0
    # A heavy row is still one example.
    trust = examples / (examples + _TRUST) * f1.any(1)
    return expit(trust * _peak(f1) + (1 - trust) * shared)


def _peak(curves: np.ndarray) -> np.ndarray:
    """Return where on the grid each row is highest, once smoothed; on a plateau, its middle."""
    kernel = np.exp(-0.5 * ((_GRID[:, None] - _GRID) / 0.25) ** 2)
    smooth = curves @ (kernel / kernel.sum(0))
    top = smooth >= smooth.max(1, keepdims=True) - 1e-9
    return (top * _GRID).sum(1) / top.sum(1)
