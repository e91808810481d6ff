"""Fit weights to rows in memory: by one solve, by a search, or through a teacher."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch._core.validation import checked_fields
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.model.model import Model
from textclf_torch.settings import instantiate
from textclf_torch.settings.fit import FitSettings, TextSettings, loosened
from textclf_torch.settings.models import kind_of
from textclf_torch.solvers.fits import Fit, Targets
from textclf_torch.solvers.solve import solve
from textclf_torch.solvers.trainer import NO_CALLBACKS, Callbacks
from textclf_torch.training.device_choice import device_for
from textclf_torch.training.featurizing import fit_features, prepare, without_counts
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.thresholds import HeldOut, ThresholdTuner
from textclf_torch.training.tuning import ModelTuner, Refitter
from textclf_torch.training.validation import validator


class UntunedModel(NamedTuple):
    """A model, its out-of-fold probabilities if a search made any, and the way to fit it again."""

    model: Model
    held_out: HeldOut | None
    refitter: Refitter


@dataclass
class MemoryFitter:
    """`validation` has no copies of `rows`, and `all_validation` is what the user gave.

    `started` and `counted` are the `perf_counter` times before and after the texts are prepared.
    """

    rows: LabelledRows
    validation: LabelledRows | None
    all_validation: LabelledRows | None
    started: float
    counted: float = 0.0

    def fit(self, settings: FitSettings, callbacks: Callbacks) -> UntunedModel:
        if not isinstance(settings, TextSettings) or settings.encoder is None:
            return self._on_labelled_rows(settings, callbacks)
        if settings.encoder_distill:
            return self._through_teacher(settings, callbacks)
        from textclf_torch.training.few_labels import preparing

        self.rows, learner = preparing.learner_for(settings, self.rows, self.validation)
        judged = learner is None or preparing.folds_can_judge(settings, self.rows)
        if learner is None or (judged and kind_of(settings).method == "search"):
            fitted = self._on_labelled_rows(settings, callbacks, learner)
        else:
            fitted = self._with_extra_rows(settings, callbacks, learner, judged)
        if learner:
            details = fitted.model.details
            details.few_labels = preparing.description_of(learner, self.rows) | (
                details.few_labels or {}
            )
        return fitted

    @property
    def _watched(self) -> LabelledRows | None:
        """The rows that the trainer scores at every step."""
        return self.validation or self.all_validation

    def _on_labelled_rows(
        self, settings: FitSettings, callbacks: Callbacks, learner: Any = None
    ) -> UntunedModel:
        rows = _prepared(settings, self.rows)
        self.counted = time.perf_counter()
        if isinstance(settings, TextSettings) and kind_of(settings).method == "search":
            from textclf_torch.training.auto.search import Search

            search = Search(settings, rows, self.started, learner)
            return UntunedModel(*search.run(), Refitter(search.rows, search.fit_again))
        model = _fit_weights(settings, rows, self._watched, callbacks)
        return UntunedModel(model, None, Refitter(rows, partial(_fit_weights, loosened(settings))))

    def _with_extra_rows(
        self, settings: TextSettings, callbacks: Callbacks, learner: Any, judged: bool
    ) -> UntunedModel:
        """Fit one model on the rows, the labels' names and, if they help, the unlabelled texts."""
        from textclf_torch.training.few_labels import preparing, safeguard

        self.counted = time.perf_counter()
        rows = replace(self.rows, inputs=without_counts(self.rows.inputs))
        plain = settings if judged else preparing.last_layer_settings(settings)
        fit = partial(_fit_weights, last_layer_only=not judged)

        def fit_fold(rows: LabelledRows, self_trained: bool) -> Model:
            extended = learner.with_extra_rows(rows, self_trained=self_trained, in_fold=True)
            return fit(loosened(plain), extended)

        self_trained = learner.spreads
        if self_trained and judged:
            ways = True, False
            best = safeguard.best_candidate(
                rows, settings, lambda rows: [fit_fold(rows, way) for way in ways]
            )
            self_trained = ways[best]
        extended = learner.with_extra_rows(rows, self_trained=self_trained, in_fold=False)
        model = fit(plain, extended, self._watched, callbacks)
        if learner.spreads and not self_trained:
            model.details.few_labels = {"unlabelled_used": False}
        return UntunedModel(
            model, None, Refitter(rows, partial(fit_fold, self_trained=self_trained))
        )

    def _through_teacher(self, settings: TextSettings, callbacks: Callbacks) -> UntunedModel:
        from textclf_torch.training.few_labels import distillation, preparing

        teaching = distillation.teacher_settings(settings)
        teacher, held_out, refitter = self.fit(teaching, NO_CALLBACKS)
        teacher.settings = saved_settings(teaching)
        tuner = ModelTuner(ThresholdTuner(teaching, teacher.labels), self.validation, refitter)
        teacher = tuner.finish(teacher, held_out, None)
        plain = distillation.student_settings(settings, self.rows)
        student = distillation.Student(teacher, refitter, partial(_fit_weights, loosened(plain)))
        if preparing.folds_can_judge(settings, self.rows):
            student.choose_weighting(settings)
        rows = distillation.taught_rows(teacher, self.rows, student.weighting)
        model = _fit_weights(plain, rows, self._watched, callbacks)
        model.details.teacher = teacher
        used = {"unlabelled_used": student.weighting != "none"}
        model.details.few_labels = (teacher.details.few_labels or {}) | used
        return UntunedModel(model, None, student.refitter())


def saved_settings(settings: FitSettings) -> TextSettings:
    """Return the settings as a `Model` keeps them, with only plain values that JSON can hold."""
    saved = TextSettings(**checked_fields(settings))
    saved.optimizer, saved.loss = map(instantiate.describe, (settings.optimizer, settings.loss))
    saved.features = saved.features and replace(saved.features)
    return saved


def _prepared(settings: FitSettings, rows: LabelledRows) -> LabelledRows:
    return replace(rows, inputs=prepare(settings, rows.inputs, rows.labels.n_outputs))


def _fit_weights(
    settings: FitSettings,
    rows: LabelledRows,
    validation: LabelledRows | None = None,
    callbacks: Callbacks = NO_CALLBACKS,
    *,
    last_layer_only: bool = False,
) -> Model:
    started, rows = time.perf_counter(), _prepared(settings, rows)
    robust = callbacks.checkpoints is None or callbacks.checkpoints.robust_columns
    featurizers, blocks = fit_features(settings, rows, robust)
    n_features = sum(block.shape[1] for block in blocks)
    device = device_for(settings, rows.inputs, rows.labels.n_outputs, n_features)
    if last_layer_only:
        # A column of zeros keeps a weight of zero under every solver.
        encoder: Any = featurizers[1]
        blocks[0] = csr_matrix(blocks[0].shape, dtype=np.float32)
        blocks[1][:, encoder.centre.shape[1] :] = 0
    features = BlockMatrix.of(blocks, device)
    del blocks
    validate = validator(settings, validation, featurizers, device)
    seconds = time.perf_counter() - started
    targets, fits = Targets(rows.labels, rows.targets, device), [Fit(settings, rows.weights)]
    (solution,) = solve(features, targets, fits, None, validate, callbacks)
    model = solution.model(settings, featurizers, rows.labels)
    model.details.feature_seconds = seconds
    return model
