"""Set a model's decision thresholds, from the settings or by tuning them on held-out rows."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from textclf_torch._core.labels import LabelSet, indicator, infer_positive_class
from textclf_torch._core.validation import format_setting
from textclf_torch._kernels.threads import kernel
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.evaluation.coverage import NEVER, confidence_of
from textclf_torch.model.decision import Decision, UnsupportedTarget
from textclf_torch.settings.fit import FitSettings, kind_of
from textclf_torch.training.target_thresholds import ThresholdChoice, for_precision, for_recall

# The thresholds that are tried for F1, in log-odds.
_GRID = np.linspace(-8, 4, 241)
# With this many held-out examples, a label's own threshold and the shared one count equally.
_TRUST = 10
# With fewer held-out rows than this, no threshold is tuned for F1.
_MIN_ROWS = 10


class HeldOut(NamedTuple):
    """Validation or out-of-fold rows, with probabilities from models that did not train on them.

    `probabilities` is (rows, labels). `groups` has a group number for each row, if the rows come in
    groups such as authors. `reported` is a mask of the rows that may count towards a score that the
    user sees, or None if all may. It leaves out rows that were labelled because they were hard.
    """

    probabilities: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    reported: np.ndarray | None = None


class UnsupportedTargetWarning(DataWarning):
    """The held-out rows do not show that the model can reach a `target_*` setting."""


class ThresholdTuner:
    """Sets a model's thresholds from `positive`, `threshold` and the `target_*` settings.

    The constructor checks those settings against the labels, so create it before training.
    `needs_held_out` then says whether the thresholds are tuned, and so need held-out probabilities.
    """

    def __init__(self, settings: FitSettings, labels: LabelSet) -> None:
        self.settings = settings
        self.labels = labels
        self.has_target = settings.targets.for_label is not None
        self.requested = self.has_target or settings.threshold is not None
        self.positive = infer_positive_class(labels.names) if labels.binary else None
        if settings.positive is not None:
            if len(labels) != 2 and not self.requested:
                raise InputError(
                    f"With {len(labels)} labels, `positive` needs a threshold or a target to apply "
                    "to. Add `threshold`, `target_precision` or `target_recall`, or remove it."
                )
            self.positive = labels.index(settings.positive, "`positive`")
        elif self.requested and self.positive is None and not labels.multilabel:
            choices = [format_setting("positive", name) for name in labels.names[:2]]
            raise InputError(
                f"A threshold or a target applies to one class, and the data has {len(labels)}. "
                f"Say which class, as in {' or '.join(choices)}."
            )
        # Multilabel thresholds are tuned for F1, unless the user set all of them in another way.
        all_requested = self.requested and self.positive is None
        self.tunes_f1 = labels.multilabel and not all_requested
        uses_metric = self.tunes_f1 or kind_of(settings).method == "search"
        if settings.metric != FitSettings.metric and not uses_metric:
            raise InputError(
                '`metric` needs `model="auto"`, or multilabel thresholds to tune. This fit has '
                "neither, so the setting would have no effect. Remove it."
            )
        self.needs_held_out = self.has_target or self.tunes_f1

    def apply(
        self, decision: Decision, held_out: HeldOut | None
    ) -> tuple[Decision, list[UnsupportedTarget]]:
        """Return the decision with its thresholds and `min_confidence`, and any unmet targets.

        A threshold that is neither tuned nor given is 0.5.
        """
        settings = self.settings
        unsupported: list[UnsupportedTarget] = []
        thresholds = np.full(len(self.labels), 0.5)
        if self.tunes_f1 and held_out:
            thresholds = self._for_f1(held_out)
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
        if any(not target.labels for target in unsupported):
            decision = replace(decision, min_confidence=NEVER)
        return decision, unsupported

    def untargeted(self, decision: Decision, held_out: HeldOut | None) -> Decision:
        """Return the decision that `apply` would give without `threshold` or any `target_*`."""
        if not (self.labels.multilabel and held_out):
            return decision
        return replace(decision, thresholds=self._for_f1(held_out))

    def _for_f1(self, held_out: HeldOut) -> np.ndarray:
        return thresholds_for_f1(
            held_out.probabilities, held_out.targets, held_out.weights, self.settings
        )

    def _for_target(
        self, labels: list[int], held_out: HeldOut
    ) -> tuple[list[float], list[UnsupportedTarget]]:
        """Return the thresholds at which `labels` reach the target precision or recall.

        The second result reports the target if the held-out rows cannot support it.
        """
        probabilities, targets, weights, groups, _ = held_out
        assert self.settings.targets.for_label
        metric, target = self.settings.targets.for_label
        gold = indicator(targets, len(self.labels))
        choose = for_recall if metric == "recall" else for_precision
        choices = {
            k: choose(probabilities[:, k], gold[:, k], weights, target, groups) for k in labels
        }
        failed = [label for label, choice in choices.items() if choice.threshold is None]
        fallback = NEVER
        unsupported = []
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
            if shared is None:
                fallback = 0.5
                unsupported = [UnsupportedTarget("target_recall", target, best, [])]
            else:
                fallback = shared
        thresholds = (choice.threshold for choice in choices.values())
        return [fallback if value is None else value for value in thresholds], unsupported


def _confidence_for(decision: Decision, held_out: HeldOut, accuracy: float) -> ThresholdChoice:
    """Choose the `min_confidence` at which the rows that are still answered reach `accuracy`.

    A multilabel row counts as right only if all its labels are right.
    """
    probabilities, targets, weights, groups, _ = held_out
    decided = decision.decide(probabilities)
    right = (decided == targets).reshape(len(targets), -1).all(1)
    return for_precision(confidence_of(decided, probabilities), right, weights, accuracy, groups)


def thresholds_for_f1(
    probabilities: np.ndarray, gold: np.ndarray, weights: np.ndarray, settings: FitSettings
) -> np.ndarray:
    """Tune a multilabel model's thresholds for F1. Return one for each label, (k,).

    `probabilities` and the 0/1 matrix `gold` are (n, k). The threshold that maximises each label's
    F1 is shrunk towards a threshold that all labels share, and rarer labels are shrunk more. The
    shared threshold maximises macro-F1 if that is `settings.metric`, and otherwise the mean of
    micro-F1 and macro-F1. If the metric is micro-F1, all labels get the same threshold.

    Held-out scores suggest too high a threshold for rare labels. So the shared threshold is
    lowered, at the cost of a little micro-F1: by 1 in log-odds if the metric is macro-F1. Otherwise
    it is lowered by 0.5 for `model="auto"`, and not at all for other models.
    """
    n_labels = gold.shape[1]
    examples = gold.sum(0)
    is_blend = kind_of(settings).method == "search"
    if len(gold) < _MIN_ROWS or (is_blend and not (examples > 1).any()):
        # The folds learned almost nothing, and tuning on them would predict every label.
        return np.full(n_labels, 0.5)

    # For each label, the weights of the rows at or above each threshold in `_GRID`: of all rows,
    # and of those that have the label. A first column has the total with no threshold.
    histograms = np.zeros((2, n_labels, len(_GRID) + 1))
    cells = (np.ascontiguousarray(part) for part in (probabilities, gold))
    _add_to_histograms(*cells, weights.astype(float), histograms)
    of_all, of_true = histograms[..., ::-1].cumsum(2)[..., ::-1]
    predicted = of_all[:, 1:]
    support, hits = np.split(of_true, [1], axis=1)
    f1 = 2 * hits / np.maximum(predicted + support, 1e-300)
    micro = 2 * hits.sum(0) / np.maximum(predicted.sum(0) + support.sum(), 1e-300)
    if settings.metric == "micro_f1":
        return expit(_peak(micro[None])).repeat(n_labels)
    if settings.metric == "macro_f1":
        shared = _peak(f1.mean(0)[None]) - 1.0
    else:
        shared = _peak((f1.mean(0) + micro)[None])
        if is_blend:
            shared -= 0.5
    # Examples are counted without their weights, since a heavy row is no more evidence.
    trust = examples / (examples + _TRUST) * f1.any(1)
    return expit(trust * _peak(f1) + (1 - trust) * shared)


@partial(kernel, error_model="numpy")
def _add_to_histograms(
    probabilities: np.ndarray, gold: np.ndarray, weights: np.ndarray, histograms: np.ndarray
) -> None:
    """Add each row's weight to the bins of its probabilities. Bin i ends at `_GRID[i]`.

    `histograms[1, k]` counts the rows that have label k. `histograms[0, k]` counts all rows, except
    those below the grid, which are the great majority if there are many labels.
    """
    lowest, bins_per_unit = 1 / (1 + np.exp(-_GRID[0])), 1 / (_GRID[1] - _GRID[0])
    for row in range(len(gold)):
        for label in range(gold.shape[1]):
            p = probabilities[row, label]
            place = 0
            if p >= lowest:
                steps = (np.log(p / (1 - p)) - _GRID[0]) * bins_per_unit
                place = int(min(steps + 1, len(_GRID)))
                histograms[0, label, place] += weights[row]
            if gold[row, label]:
                histograms[1, label, place] += weights[row]


def _peak(curves: np.ndarray) -> np.ndarray:
    """Smooth each F1 curve, a row of values over `_GRID`, and return the log-odds of its peak.

    If a curve has a flat top, the result is the middle of that plateau.
    """
    bell = np.exp(-0.5 * ((_GRID[:, None] - _GRID) / 0.25) ** 2)
    smooth = curves @ (bell / bell.sum(0))
    top = smooth >= smooth.max(1, keepdims=True) - 1e-9
    return (top * _GRID).sum(1) / top.sum(1)
