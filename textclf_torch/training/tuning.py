"""What follows the weights' fit, in order: the size limit, calibration, thresholds, abstaining."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.formatting import warn
from textclf_torch.evaluation import quick_scores
from textclf_torch.evaluation.coverage import answers
from textclf_torch.model import storage
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import needing_held_out_rows
from textclf_torch.training.out_of_fold import Fold, class_was_seen, out_of_fold, splits_of
from textclf_torch.training.pruning import Pruner
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.size_limit import shrink
from textclf_torch.training.thresholds import HeldOut, Thresholding

_FOLDS = 3


class Refitting(NamedTuple):
    """The training rows, and how to fit the same kind of model to a part of them."""

    rows: LabelledRows
    fit: Callable[[LabelledRows], Model]


class Tuning:
    """Tunes on the validation rows or, with none, out of fold. A stream has no `training`."""

    def __init__(
        self,
        thresholding: Thresholding,
        validation: LabelledRows | None,
        training: Refitting | None,
    ) -> None:
        self.thresholding, self.validation, self.training = thresholding, validation, training
        self.settings = thresholding.settings
        self.held = validation or (training.rows if training else None)
        # Whether the model that scored each of `held` had seen its class, if a fold's model did.
        self.seen: np.ndarray | None = None

    def finish(self, model: Model, found: HeldOut | None, frequencies: np.ndarray | None) -> Model:
        """Return the model to keep. `found` is a search's, and `frequencies` are a stream's.

        A model that had to shrink has `details.unlimited`, the model that it would have been.
        """
        settings, small = self.settings, None
        if settings.max_megabytes is not None:
            sample = self.training.rows if self.training else self.held
            assert sample is not None
            small = shrink(
                model, settings.max_megabytes, sample.inputs, frequencies, sample.weights
            )
        if self.validation or settings.calibrate:
            found = None
        models = [model, small.model] if small else [model]
        scores: list[Any] = [None] * len(models)
        wanted = settings.calibrate or settings.target_accuracy is not None
        if (wanted or self.thresholding.needs_held_out) and self.held and (small or not found):
            scores = self._held_out_scores(models, small.n_weights if small else None)
        if small is None:
            self._tune(model, scores[0], found)
        else:
            self._tune(small.model, scores[1], None)
            with warnings.catch_warnings(action="ignore"):
                self._tune(model, scores[0], found)
            small.model.details.unlimited = model
        if settings.max_megabytes is not None:
            models[-1].details.size = {**_size(models[-1]), "unlimited": _size(model)}
        return models[-1]

    def _held_out_scores(self, models: list[Model], n_weights: int | None) -> list[np.ndarray]:
        """Return each model's scores of `held`. Folds prune to as many weights as the whole did."""
        if self.validation:
            return [one.scores(self.validation.inputs) for one in models]
        assert self.training is not None
        rows, fit = self.training
        splits = splits_of(rows, self.settings, min(_FOLDS, len(rows)), self.settings.seed)
        # A row's later copies are in no fold. With times, neither are the earliest rows.
        held = np.concatenate([split.held for split in splits])
        order = held.argsort()
        self.held = rows if len(held) == len(rows) else rows.take(held[order])
        self.seen = class_was_seen(rows, splits)[order]
        purpose = "the thresholds" if self.thresholding.needs_held_out else "the confidence"
        folds = out_of_fold(rows, splits, fit, f"tuning {purpose}", self.settings.verbose)
        parts = map(partial(_fold_scores, n_weights=n_weights), folds)
        return [np.concatenate(own)[order] for own in zip(*parts, strict=True)]

    def _tune(self, model: Model, scores: np.ndarray | None, held_out: HeldOut | None) -> None:
        if held_out is None and scores is not None and self.held:
            if self.settings.calibrate:
                from textclf_torch.training.calibration import calibrate

                scores = calibrate(model, scores, self.held, self.seen)
            probabilities = model.decision.probabilities(scores)
            held_out = HeldOut(probabilities, self.held.targets, self.held.weights)
        model.decision, unsupported = self.thresholding.apply(model.decision, held_out)
        model.details.unsupported_targets = unsupported
        for one in unsupported:
            warn(str(one))
        changed = self.thresholding.asked or needing_held_out_rows(self.settings)
        if changed and (search := model.details.search) and search["cv"]:
            # The search's own scores are those of the blend before any of this.
            own = None if self.validation else held_out
            model.details.search = search | {"cv": own and _scores_as_served(model, own)}


def _scores_as_served(model: Model, held_out: HeldOut) -> dict[str, float]:
    decided = model.decision.decide(held_out.probabilities)
    given = answers(decided, held_out.probabilities, model.decision.min_confidence)
    scores = quick_scores(held_out.targets, given, len(model.labels), held_out.weights)
    return scores | {"rows": len(given)}


def _fold_scores(fold: Fold[Model], n_weights: int | None) -> list[np.ndarray]:
    """Return the held-out scores of the fold's model and, with `n_weights`, of a pruned copy."""
    models, train = [fold.fitted], fold.train
    if n_weights is not None:
        pruner = Pruner(fold.fitted, train.inputs, n_weights + 1, None, train.weights)
        models.append(pruner.keeping(n_weights))
    return [one.scores(fold.held.inputs) for one in models]


def _size(model: Model) -> dict[str, Any]:
    return {
        "megabytes": storage.size(model) / 1e6,
        "features": len(model.weights),
        "nonzero_weights": model.result.nonzero_weights,
    }
