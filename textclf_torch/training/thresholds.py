"""Set a model's thresholds, either from the settings or by tuning them on held-out rows."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from textclf_torch._core.formatting import listing, shorten
from textclf_torch._core.labels import LabelSet, indicator, infer_positive_class
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.evaluation.coverage import NEVER, confidence_of
from textclf_torch.model.decision import Decision
from textclf_torch.settings.checks import refuse_conflicting_targets
from textclf_torch.settings.fit import FitSettings
from textclf_torch.settings.models import kind_of
from textclf_torch.training.target_thresholds import ThresholdChoice, for_precision, for_recall

_GRID = np.linspace(-8, 4, 241)
# With this many held-out examples, a label's own threshold and the shared one count equally.
_TRUST = 10
# With fewer held-out rows than this, no threshold is tuned for F1.
_MIN_ROWS = 10
_LABELS_LISTED = 10


class HeldOut(NamedTuple):
    """Held-out rows, with (rows, labels) probabilities from a model that never saw them.

    `groups` has a number for each row, if the rows come in groups such as authors. `reported`
    marks the rows that a reported score may use, if that is not all of them.
    """

    probabilities: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    reported: np.ndarray | None = None


class UnsupportedTarget(NamedTuple):
    """A target that the held-out rows cannot support, and the best one that they can.

    The model then never predicts `labels`. If that list is empty, it abstains on every row.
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
            f"The held-out rows cannot support {format_setting(self.setting, self.target)}, "
            f"so the model {outcome}. The best target that they support{for_any} is "
            f"{math.floor(100 * self.best) / 100:g}. Lower the target, or add rows."
        )


class ThresholdTuner:
    """Checks `positive`, `threshold` and the targets before a fit, and applies them after it.

    A `resumed` fit skips some checks, because an earlier release may have allowed its settings.
    """

    def __init__(self, settings: FitSettings, labels: LabelSet, resumed: bool = False) -> None:
        self.settings, self.labels = settings, labels
        self.has_target = settings.targets.for_label is not None
        self.requested = self.has_target or settings.threshold is not None
        self.positive = infer_positive_class(labels.names) if labels.binary else None
        if not resumed:
            refuse_conflicting_targets(settings)
        if settings.positive is not None:
            if len(labels) != 2 and not self.requested:
                raise InputError("`positive` needs a threshold or a target. Give one.")
            self.positive = labels.index(settings.positive, "`positive`")
        elif self.requested and self.positive is None and labels.binary and resumed:
            # A run of 0.2.0 had no need to name its class. Its threshold was for the second one.
            self.positive = 1
        elif self.requested and self.positive is None and not labels.multilabel:
            choices = [format_setting("positive", name) for name in labels.names[:2]]
            raise InputError(
                f"With these {len(labels)} classes, a threshold or a target needs its class. "
                f"Add it, as in {' or '.join(choices)}."
            )
        self.tunes_f1 = labels.multilabel and not (self.requested and self.positive is None)
        uses_metric = self.tunes_f1 or kind_of(settings).method == "search"
        if settings.metric != FitSettings.metric and not uses_metric:
            raise InputError('`metric` needs `model="auto"`, or multilabel thresholds to tune.')
        self.needs_held_out = self.has_target or self.tunes_f1

    def apply(
        self, decision: Decision, held_out: HeldOut | None
    ) -> tuple[Decision, list[UnsupportedTarget]]:
        """Add the thresholds and `min_confidence`. A threshold that is not tuned or set is 0.5."""
        settings = self.settings
        unsupported: list[UnsupportedTarget] = []
        thresholds = np.full(len(self.labels), 0.5)
        if self.tunes_f1 and held_out:
            thresholds = thresholds_for_f1(*held_out[:3], settings)
        chosen = list(range(len(self.labels))) if self.positive is None else [self.positive]
        if settings.threshold is not None:
            thresholds[chosen] = settings.threshold
        elif self.has_target:
            assert held_out is not None
            thresholds[chosen], unsupported = self._for_target(chosen, held_out)
        if self.labels.multilabel:
            decision = replace(decision, thresholds=thresholds)
        else:
            threshold = thresholds[chosen] if self.requested else None
            decision = replace(decision, thresholds=threshold, positive=self.positive)
        if (accuracy := settings.targets.accuracy) is not None:
            assert held_out is not None
            min_confidence, best = _confidence_for(decision, held_out, accuracy)
            decision = replace(decision, min_confidence=min_confidence)
            if min_confidence is None:
                unsupported.append(UnsupportedTarget("target_accuracy", accuracy, best, []))
        if any(not one.labels for one in unsupported):
            decision = replace(decision, min_confidence=NEVER)
        return decision, unsupported

    def untargeted(self, decision: Decision, held_out: HeldOut | None) -> Decision:
        """Return the decision that `apply` would give if no threshold or target had been set."""
        if not (self.labels.multilabel and held_out):
            return decision
        return replace(decision, thresholds=thresholds_for_f1(*held_out[:3], self.settings))

    def _for_target(
        self, labels: list[int], held_out: HeldOut
    ) -> tuple[list[float], list[UnsupportedTarget]]:
        """Return the thresholds of some labels, under a target for precision or for recall."""
        probabilities, targets, weights, groups, _ = held_out
        assert self.settings.targets.for_label
        gold, (metric, target) = (
            indicator(targets, len(self.labels)),
            self.settings.targets.for_label,
        )
        choose = for_recall if metric == "recall" else for_precision
        choices = {
            k: choose(probabilities[:, k], gold[:, k], weights, target, groups) for k in labels
        }
        failed = [label for label, choice in choices.items() if choice.threshold is None]
        otherwise, unsupported = NEVER, []
        if failed and metric == "precision":
            best = max(choices[label].best for label in failed)
            names = [self.labels.names[label] for label in failed]
            unsupported = [UnsupportedTarget("target_precision", target, best, names)]
        elif failed:
            # A label that is never predicted has no recall. So labels with too few rows share one
            # threshold. It is tuned on their pooled rows or, if that fails too, on all labels.
            for pool in failed, labels:
                cells = probabilities[:, pool].ravel(), gold[:, pool].ravel()
                pooled = None if groups is None else groups.repeat(len(pool))
                shared, best = for_recall(*cells, weights.repeat(len(pool)), target, pooled)
                if shared is not None:
                    break
            otherwise = 0.5 if shared is None else shared
            unsupported = [UnsupportedTarget("target_recall", target, best, [])] * (shared is None)
        thresholds = (choice.threshold for choice in choices.values())
        return [otherwise if one is None else one for one in thresholds], unsupported


def _confidence_for(decision: Decision, held_out: HeldOut, accuracy: float) -> ThresholdChoice:
    """Return the `min_confidence` that supports an accuracy. All of a row's labels must match."""
    probabilities, targets, weights, groups, _ = held_out
    decided = decision.decide(probabilities)
    right = (decided == targets).reshape(len(targets), -1).all(1)
    return for_precision(confidence_of(decided, probabilities), right, weights, accuracy, groups)


def thresholds_for_f1(
    probabilities: np.ndarray, gold: np.ndarray, weights: np.ndarray, settings: FitSettings
) -> np.ndarray:
    """Return a threshold per label, (k,), from (n, k) probabilities and gold labels.

    The threshold that maximises each label's F1 is shrunk towards a shared threshold, and rarer
    labels shrink more. The shared threshold maximises macro-F1 if that is the metric, and otherwise
    the mean of micro- and macro-F1. With micro-F1 as the metric, all labels use one threshold.

    Held-out scores suggest too high a threshold for rare labels. So the shared one is lowered, by
    1 in log-odds for macro-F1 or else by 0.5 for `auto`, at the cost of a little micro-F1.
    """
    n_labels, n_bins = gold.shape[1], len(_GRID) + 1
    examples, is_blend = gold.sum(0), kind_of(settings).method == "search"
    if len(gold) < _MIN_ROWS or (is_blend and not (examples > 1).any()):
        # The folds learned almost nothing, and tuning on them would predict every label.
        return np.full(n_labels, 0.5)

    def reaching(cells: np.ndarray) -> np.ndarray:
        """Sum the row weights of the cells at or above each point of the grid, (k, points)."""
        rows, labels = np.divmod(np.flatnonzero(cells), n_labels)
        steps = (logit(probabilities[rows, labels]) - _GRID[0]) / (_GRID[1] - _GRID[0])
        bins = (steps + 1).clip(0, len(_GRID)).astype(np.int64) + labels * n_bins
        histogram = np.bincount(bins, weights[rows], n_labels * n_bins).reshape(n_labels, n_bins)
        return histogram[:, ::-1].cumsum(1)[:, ::-1]

    # With many labels, most probabilities lie below the grid.
    predicted = reaching(probabilities >= expit(_GRID[0]))[:, 1:]
    support, hits = np.split(reaching(gold), [1], axis=1)
    f1 = 2 * hits / np.maximum(predicted + support, 1e-300)
    micro = 2 * hits.sum(0) / np.maximum(predicted.sum(0) + support.sum(), 1e-300)
    if settings.metric == "micro_f1":
        return expit(_peak(micro[None])).repeat(n_labels)
    for_macro = settings.metric == "macro_f1"
    shared = _peak((f1.mean(0) + (not for_macro) * micro)[None])
    shared -= 1.0 if for_macro else 0.5 if is_blend else 0.0
    # Examples are counted without their weights, since a heavy row is no more evidence.
    trust = examples / (examples + _TRUST) * f1.any(1)
    return expit(trust * _peak(f1) + (1 - trust) * shared)


def _peak(curves: np.ndarray) -> np.ndarray:
    """Return the grid value where each smoothed curve peaks, or the middle of its plateau."""
    kernel = np.exp(-0.5 * ((_GRID[:, None] - _GRID) / 0.25) ** 2)
    smooth = curves @ (kernel / kernel.sum(0))
    top = smooth >= smooth.max(1, keepdims=True) - 1e-9
    return (top * _GRID).sum(1) / top.sum(1)
