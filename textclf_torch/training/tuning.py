"""The steps after the fit, in order: the size limit, calibration, rejection and thresholds."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.formatting import warn
from textclf_torch.evaluation import quick_scores
from textclf_torch.evaluation.coverage import apply_min_confidence
from textclf_torch.features.base import Inputs
from textclf_torch.model import storage
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import needing_held_out_rows
from textclf_torch.training.out_of_fold import Fold, class_was_seen, out_of_fold, splits_of
from textclf_torch.training.pruning import Pruner
from textclf_torch.training.rejection import tune_rejection
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.size_limit import shrink
from textclf_torch.training.thresholds import HeldOut, ThresholdTuner

_FOLDS = 3


class Refitter(NamedTuple):
    """The training rows, and a function that fits the same kind of model to a subset of them."""

    rows: LabelledRows
    fit: Callable[[LabelledRows], Model]


class ModelTuner:
    """Tunes on the validation rows or, if there are none, on folds. A stream has no `refitter`."""

    def __init__(
        self, thresholds: ThresholdTuner, validation: LabelledRows | None, refitter: Refitter | None
    ) -> None:
        self.thresholds, self.validation, self.refitter = thresholds, validation, refitter
        self.settings = thresholds.settings
        self.rows = validation or (refitter.rows if refitter else None)
        # With folds, whether the model that scored each of `rows` was trained on that row's class.
        self.class_seen: np.ndarray | None = None

    def finish(self, model: Model, known: HeldOut | None, frequencies: np.ndarray | None) -> Model:
        """Return the final model. If it was pruned, `details.unlimited` is the unpruned one.

        `known` holds the out-of-fold probabilities of a search. `frequencies` come from a stream.
        """
        settings, small = self.settings, None
        if settings.max_megabytes is not None:
            rows = self.refitter.rows if self.refitter else self.validation
            assert rows is not None
            inputs, weights = _rows_to_prune_by(rows)
            small = shrink(model, settings.max_megabytes, inputs, frequencies, weights)
        needs_scores = settings.calibrate or settings.out_of_scope is not None
        if self.validation or needs_scores:
            known = None
        models = [model, small.model] if small else [model]
        scores: list[Any] = [None] * len(models)
        wanted = needs_scores or settings.target_accuracy is not None
        if (wanted or self.thresholds.needs_held_out) and self.rows and (small or not known):
            scores = self._held_out_scores(models, small.n_weights if small else None)
        if small is None:
            self._tune(model, scores[0], known)
        else:
            self._tune(small.model, scores[1], None)
            with warnings.catch_warnings(action="ignore"):
                self._tune(model, scores[0], known)
            small.model.details.unlimited = model
        if settings.max_megabytes is not None:
            models[-1].details.size = {**_size(models[-1]), "unlimited": _size(model)}
        return models[-1]

    def _held_out_scores(self, models: list[Model], n_weights: int | None) -> list[np.ndarray]:
        """Return each model's scores for `rows`. Each fold's model is pruned to `n_weights` too."""
        if self.validation:
            return [one.scores(self.validation.inputs) for one in models]
        assert self.refitter is not None
        rows, fit = self.refitter
        splits = splits_of(rows, self.settings, min(_FOLDS, len(rows)), self.settings.seed)
        # No fold holds out a row's later copies or, with times, the earliest rows.
        held = np.concatenate([split.held for split in splits])
        order = held.argsort()
        self.rows = rows if len(held) == len(rows) else rows.take(held[order])
        self.class_seen = class_was_seen(rows, splits)[order]
        purpose = "the thresholds" if self.thresholds.needs_held_out else "the confidence"
        folds = out_of_fold(rows, splits, fit, f"tuning {purpose}", self.settings.verbose)
        parts = map(partial(_fold_scores, n_weights=n_weights), folds)
        return [np.concatenate(scores)[order] for scores in zip(*parts, strict=True)]

    def _tune(self, model: Model, scores: np.ndarray | None, held_out: HeldOut | None) -> None:
        if held_out is None and scores is not None and self.rows:
            if self.settings.calibrate:
                from textclf_torch.training.calibration import calibrate

                scores = calibrate(model, scores, self.rows, self.class_seen)
            if self.settings.out_of_scope is not None:
                scores = tune_rejection(model, scores, self.rows)
            probabilities = model.decision.probabilities(scores)
            rows, hard = self.rows, self.rows.hard
            reported = None if hard is None or hard.all() else ~hard
            held_out = HeldOut(probabilities, rows.targets, rows.weights, rows.groups, reported)
        if model.details.teacher:
            model.details.untargeted_decision = self.thresholds.untargeted(model.decision, held_out)
        model.decision, unsupported = self.thresholds.apply(model.decision, held_out)
        model.details.unsupported_targets = unsupported
        for one in unsupported:
            warn(str(one))
        changed = self.thresholds.requested or needing_held_out_rows(self.settings)
        if changed and (search := model.details.search) and search["cv"]:
            # The search scored its blend before this tuning, so those scores are out of date.
            folds = None if self.validation else held_out
            model.details.search = search | {"cv": folds and _scores_as_served(model, folds)}


def _scores_as_served(model: Model, held_out: HeldOut) -> dict[str, float]:
    decided = model.decision.decide(held_out.probabilities)
    served = apply_min_confidence(decided, held_out.probabilities, model.decision.min_confidence)
    rows = slice(None) if held_out.reported is None else held_out.reported
    targets, weights = held_out.targets[rows], held_out.weights[rows]
    return quick_scores(targets, served[rows], len(model.labels), weights) | {"rows": len(targets)}


def _fold_scores(fold: Fold[Model], n_weights: int | None) -> list[np.ndarray]:
    """Return the held-out scores of the fold's model and, with `n_weights`, of a pruned copy."""
    models = [fold.fitted]
    if n_weights is not None:
        inputs, weights = _rows_to_prune_by(fold.train)
        models.append(Pruner(fold.fitted, inputs, n_weights + 1, None, weights).keeping(n_weights))
    return [one.scores(fold.held.inputs) for one in models]


def _rows_to_prune_by(rows: LabelledRows) -> tuple[Inputs, np.ndarray | None]:
    if rows.unlabelled is None and rows.descriptions is None:
        return rows.inputs, rows.weights
    return Inputs(rows.all_texts()), None


def _size(model: Model) -> dict[str, Any]:
    return {
        "megabytes": storage.size(model) / 1e6,
        "features": len(model.weights),
        "nonzero_weights": model.result.nonzero_weights,
    }
