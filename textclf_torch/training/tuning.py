"""The steps that follow fitting the weights, which `ModelTuner` runs on held-out rows.

In order, they are: pruning to `max_megabytes` (see `pruning.py`), calibration, rejection of
out-of-scope texts, and thresholds (see `thresholds.py`).
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtr

from textclf_torch._core.labels import LabelSet
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.evaluation import quick_scores
from textclf_torch.evaluation.coverage import NEVER, apply_min_confidence, confidence_of
from textclf_torch.features.base import Inputs
from textclf_torch.model import storage
from textclf_torch.model.decision import Decision
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import needing_held_out_rows
from textclf_torch.settings.fit import FitSettings, kind_of
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.training.out_of_fold import Fold, class_was_seen, out_of_fold
from textclf_torch.training.plan import FitPlan
from textclf_torch.training.problems import has_steps
from textclf_torch.training.pruning import PrunedModel, Pruner, shrink
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.target_thresholds import for_precision
from textclf_torch.training.thresholds import HeldOut, ThresholdTuner, UnsupportedTargetWarning

# The out-of-scope label keeps this share of its own score. `tune_rejection` explains why.
_OUT_OF_SCOPE_SHARE = 0.5
# The number of rejection levels to try, and the fewest held-out rows on each side to judge them by.
_LEVELS = 400
_MIN_ROWS = 2


class Refitter(NamedTuple):
    """The training rows, and a function that fits the same kind of model to a subset of them."""

    rows: LabelledRows
    fit: Callable[[LabelledRows], Model]


class ModelTuner:
    """Applies the size limit, calibration, out-of-scope rejection and thresholds to a fitted model.

    They are tuned on the validation rows. Without validation rows, they are tuned on out-of-fold
    scores of the training rows, for which `refitter` fits a model in each fold.
    """

    def __init__(
        self,
        plan: FitPlan,
        thresholds: ThresholdTuner,
        validation: LabelledRows | None,
        refitter: Refitter | None,
    ) -> None:
        self.plan = plan
        self.settings = plan.settings
        self.thresholds = thresholds
        self.validation = validation
        self.refitter = refitter
        # The rows whose held-out scores are used for tuning.
        self.rows = validation or (refitter.rows if refitter else None)
        # With folds, whether the model that scored each of `rows` was trained on that row's class.
        self.class_seen: np.ndarray | None = None

    def finish(self, model: Model, known: HeldOut | None, frequencies: np.ndarray | None) -> Model:
        """Return the final model. If it was pruned, `details.unlimited` is the unpruned model.

        `known` is `UntunedModel.held_out`: held-out probabilities from training, which can make
        cross-validation here unnecessary. `frequencies` are a stream's document frequencies, for
        pruning.
        """
        settings = self.settings
        pruned = self._pruned(model, frequencies)
        needs_raw_scores = self._calibrates(model) or settings.out_of_scope is not None
        if self.validation or needs_raw_scores:
            known = None
        needs_held_out = (
            needs_raw_scores
            or settings.targets.accuracy is not None
            or self.thresholds.needs_held_out
        )
        scores: Sequence[np.ndarray | None] = [None, None]
        if needs_held_out and self.rows and (pruned or not known):
            scores = self._held_out_scores(model, pruned)
        if pruned is None:
            final = model
            self._tune(model, scores[0], known)
        else:
            final = pruned.model
            self._tune(final, scores[1], None)
            # The unpruned model is tuned only so that the report can compare the two.
            with warnings.catch_warnings(action="ignore"):
                self._tune(model, scores[0], known)
            final.details.unlimited = model
        if settings.max_megabytes is not None:
            final.details.size = {**_size(final), "unlimited": _size(model)}
        return final

    def _calibrates(self, model: Model) -> bool:
        # A fit of ordered labels leaves its softmax's scale and biases open. A search fits its own.
        is_open = has_steps(model.labels) and kind_of(self.settings).method != "search"
        return self.settings.calibrate or is_open

    def _pruned(self, model: Model, frequencies: np.ndarray | None) -> PrunedModel | None:
        if self.settings.max_megabytes is None:
            return None
        rows = self.refitter.rows if self.refitter else self.validation
        assert rows is not None
        inputs, weights = _rows_to_prune_by(rows)
        return shrink(model, self.settings.max_megabytes, inputs, frequencies, weights)

    def _held_out_scores(self, model: Model, pruned: PrunedModel | None) -> list[np.ndarray]:
        """Return the held-out scores of `self.rows`: first the model's, then any pruned model's.

        With folds, each fold's model is pruned to the same number of weights as the final model.
        """
        if self.validation:
            models = [model, pruned.model] if pruned else [model]
            return [candidate.scores(self.validation.inputs) for candidate in models]
        assert self.refitter is not None
        rows, fit = self.refitter
        splits = self.plan.tuning_splits(rows)
        # Some rows are never held out: a text's later copies and, with times, the earliest rows.
        held = np.concatenate([split.held for split in splits])
        order = held.argsort()
        self.rows = rows if len(held) == len(rows) else rows.take(held[order])
        self.class_seen = class_was_seen(rows, splits)[order]
        purpose = "the thresholds" if self.thresholds.needs_held_out else "the confidence"
        folds = out_of_fold(rows, splits, fit, f"tuning {purpose}", self.settings.verbose)
        n_weights = pruned.n_weights if pruned else None
        by_fold = map(partial(_fold_scores, n_weights=n_weights), folds)
        return [np.concatenate(scores)[order] for scores in zip(*by_fold, strict=True)]

    def _tune(self, model: Model, scores: np.ndarray | None, held_out: HeldOut | None) -> None:
        """Tune a model in place, from `held_out` probabilities or else from held-out `scores`."""
        if held_out is None and scores is not None and self.rows:
            rows = self.rows
            if self._calibrates(model):
                scores = calibrate(model, scores, rows, self.class_seen)
            if self.settings.out_of_scope is not None:
                scores = tune_rejection(model, scores, rows)
            probabilities = model.decision.probabilities(scores)
            reported = None if rows.hard is None or rows.hard.all() else ~rows.hard
            held_out = HeldOut(probabilities, rows.targets, rows.weights, rows.groups, reported)
        if model.details.teacher:
            model.details.untargeted_decision = self.thresholds.untargeted(model.decision, held_out)
        model.decision, unsupported = self.thresholds.apply(model.decision, held_out)
        if model.levels and held_out and self.settings.targets.accuracy is not None:
            model.decision = _with_parents(model, held_out, self.settings.targets.accuracy)
            if model.decision.min_confidence != NEVER:
                unsupported = [unmet for unmet in unsupported if unmet.setting != "target_accuracy"]
        model.details.unsupported_targets = unsupported
        for target in unsupported:
            warnings.warn(str(target), UnsupportedTargetWarning, stacklevel=1)
        changed = self.thresholds.requested or needing_held_out_rows(self.settings)
        if changed and (search := model.details.search) and search["cv"]:
            # `model="auto"` measured its cross-validation scores before this tuning changed the
            # model's answers. They are measured again if the folds allow it, and else dropped.
            cv = None
            if held_out and not self.validation:
                cv = _scores_as_served(model, held_out)
            model.details.search = search | {"cv": cv}


def _with_parents(model: Model, held_out: HeldOut, accuracy: float) -> Decision:
    """Tune the probability that each level of parents needs, so that its answers reach `accuracy`.

    A level is tuned on the held-out rows that the deeper levels left unanswered.
    """
    probabilities, targets, weights, groups, _ = held_out
    decision = model.decision
    confidence = confidence_of(decision.decide(probabilities), probabilities)
    left = confidence < (decision.min_confidence or 0)
    needed: list[float] = []
    for level in model.levels[-2::-1]:
        nodes, confidence = level.likeliest(probabilities)
        right = (targets >= 0) & (nodes == level.nodes[targets])
        least = None
        if left.any():
            of_groups = None if groups is None else groups[left]
            least = for_precision(
                confidence[left], right[left], weights[left], accuracy, of_groups
            )[0]
        needed.insert(0, NEVER if least is None else float(least))
        left &= confidence < needed[0]
    if decision.min_confidence == NEVER and min(needed) < NEVER:
        # No whole path is sure enough, but the model still answers with parents.
        decision = replace(decision, min_confidence=1.0)
    return replace(decision, parent_confidences=needed)


def _scores_as_served(model: Model, held_out: HeldOut) -> dict[str, float]:
    """Score the held-out rows as `predict` would answer them, with thresholds and abstention."""
    decided = model.decision.decide(held_out.probabilities)
    served = apply_min_confidence(decided, held_out.probabilities, model.decision.min_confidence)
    rows = slice(None) if held_out.reported is None else held_out.reported
    targets = held_out.targets[rows]
    weights = held_out.weights[rows]
    return quick_scores(targets, served[rows], len(model.labels), weights) | {"rows": len(targets)}


def _fold_scores(fold: Fold[Model], n_weights: int | None) -> list[np.ndarray]:
    """Return the held-out scores of the fold's model and, with `n_weights`, of a pruned copy."""
    models = [fold.fitted]
    if n_weights is not None:
        inputs, weights = _rows_to_prune_by(fold.train)
        models.append(Pruner(fold.fitted, inputs, n_weights + 1, None, weights).keeping(n_weights))
    return [model.scores(fold.held.inputs) for model in models]


def _rows_to_prune_by(rows: LabelledRows) -> tuple[Inputs, np.ndarray | None]:
    """Return the inputs and row weights on which the importance of each weight is measured."""
    if rows.unlabelled is None and rows.descriptions is None:
        return rows.inputs, rows.weights
    return Inputs(rows.all_texts()), None


def _size(model: Model) -> dict[str, Any]:
    return {
        "megabytes": storage.size(model) / 1e6,
        "features": len(model.weights),
        "nonzero_weights": model.result.nonzero_weights,
    }


def calibrate(
    model: Model, scores: np.ndarray, rows: LabelledRows, class_seen: np.ndarray | None
) -> np.ndarray:
    """Calibrate a model in place, by fitting a temperature and biases to minimise the log loss.

    `scores` is (rows, outputs), from models that never saw these rows. This is Platt scaling for
    two classes, and temperature scaling with biases for more. Rows whose `class_seen` is false are
    ignored. The result is the rows' scores under the new biases.
    """
    from textclf_torch.training.auto.blend import BlendProblem

    link = "softmax" if model.decision.link == "ovr" else model.decision.link
    gold = rows.gold
    weights = rows.weights / rows.weights.mean()
    if rows.targets.ndim == 1:
        # A row says nothing of calibration if the model that scored it never saw its class.
        weights = weights * (rows.targets >= 0 if class_seen is None else class_seen)
    member = torch.from_numpy(scores[None].astype(np.float32))
    problem = BlendProblem(member, gold, np.zeros(len(rows)), softmax=link == "softmax")
    (slope,), offsets = problem.solve(weights[:, None])
    shift = (offsets / slope).astype(np.float32)
    model.bias = model.bias + shift
    model.decision = replace(model.decision, link=link, temperature=float(1 / slope))
    if model.layer is not None:
        model.layer.bias.detach().copy_(torch.from_numpy(model.bias))
    return scores + shift


def check_out_of_scope(settings: FitSettings, labels: LabelSet) -> None:
    """Raise InputError unless `out_of_scope` is unset, or names one of three or more classes."""
    if settings.out_of_scope is None:
        return
    shown = format_setting("out_of_scope", settings.out_of_scope)
    if labels.multilabel:
        raise InputError(
            f"{shown} needs single-label data, but yours is multilabel. A multilabel model already "
            "gives no label to a text that fits none, so remove the setting."
        )
    labels.index(settings.out_of_scope, "`out_of_scope`")
    if labels.binary:
        raise InputError(
            f"{shown} needs two or more other classes, and the data has only one. With just "
            "two classes, use `positive` with `target_precision` or `target_recall` instead."
        )


def tune_rejection(model: Model, scores: np.ndarray, rows: LabelledRows) -> np.ndarray:
    """Tune a model in place to predict `out_of_scope` when no other label scores high enough.

    The out-of-scope label was trained as an ordinary class. Here its score is halved, and a
    constant, the rejection level, is added. So a text is rejected if its best other score is low,
    and sooner if it resembles the out-of-scope training rows. The full score would fit those rows
    better, but would reject new kinds of text less well. The model is still one linear layer, so
    saving, exporting and serving need no special rule.

    The level maximises the share of out-of-scope rows rejected plus the share of right answers
    kept, on the held-out `scores`. The result is those scores under the changed model.
    """
    label = _out_of_scope_index(model)
    others = np.delete(np.arange(len(model.labels)), label)
    if _has_offset(model):
        scores = scores - scores[:, others].mean(1, keepdims=True)
    reduced = _OUT_OF_SCOPE_SHARE * scores[:, label]
    margins = scores[:, others].max(1) - reduced
    outside = rows.targets == label
    if min(outside.sum(), (~outside).sum()) < _MIN_ROWS:
        raise InputError(
            f"`out_of_scope` is tuned on held-out rows, and needs at least {_MIN_ROWS} with that "
            f"label and {_MIN_ROWS} with other labels. There are {outside.sum()} and "
            f"{(~outside).sum()}. Add more rows."
        )
    right = others[scores[:, others].argmax(1)] == rows.targets
    inside = right if right.sum() >= _MIN_ROWS else ~outside
    levels = np.linspace(margins.min(), margins.max(), _LEVELS)
    rejected = _share_below(levels, margins[outside], rows.weights[outside])
    lost = _share_below(levels, margins[inside], rows.weights[inside])
    level = float(levels[np.argmax(rejected - lost)])
    _reject_below(model, level)
    return np.where(np.arange(len(model.labels)) == label, reduced[:, None] + level, scores)


def copy_rejection(source: Model, model: Model) -> None:
    """Apply the out-of-scope rejection that was tuned for `source` to another, untuned `model`.

    `model` must be of the same kind, such as a refit of `source` on a fold. Nothing changes if
    `source` has no `out_of_scope` label.
    """
    if source.settings.out_of_scope is not None:
        model.settings = source.settings
        label = _out_of_scope_index(source)
        _reject_below(model, float(source.bias[label] - _OUT_OF_SCOPE_SHARE * model.bias[label]))


def _share_below(levels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted share of the scores below each level, smoothed by a Gaussian kernel."""
    width = max(float(scores.std()), 1e-6) * len(scores) ** -0.2
    return np.array(
        [np.average(ndtr((level - scores) / width), weights=weights) for level in levels]
    )


def _reject_below(model: Model, level: float) -> None:
    """Halve the out-of-scope label's weights and bias, and then add `level` to that bias."""
    label = _out_of_scope_index(model)
    if _has_offset(model):
        for values in model.weights, model.bias:
            values -= np.delete(values, label, -1).mean(-1, keepdims=True)
    reduced = _OUT_OF_SCOPE_SHARE * model.weights[:, label]
    if step := model.weight_step:
        # A pruned model's n-gram weights must stay multiples of its step.
        packed = reduced[: model.featurizers[0].n_features]
        packed[:] = np.rint(packed / step) * np.float32(step)
    model.weights[:, label] = reduced
    model.bias[label] = _OUT_OF_SCOPE_SHARE * model.bias[label] + level
    model.result = replace(model.result, nonzero_weights=int(np.count_nonzero(model.weights)))
    if model.layer is not None:
        model.layer = SparseLinear.from_arrays(model.weights, model.bias, model.layer.bias.device)


def _has_offset(model: Model) -> bool:
    """Whether a row's scores share a large offset, which out-of-scope rejection must subtract.

    Naive Bayes scores are log-likelihoods, which all fall as a text gets longer. Pruning removes
    the offset, because it centres each term's weights.
    """
    return model.settings.model == "naive_bayes" and model.weight_step is None


def _out_of_scope_index(model: Model) -> int:
    return model.labels.index(model.settings.out_of_scope, "`out_of_scope`")
