"""`fit(settings, rows) -> Model`: the function that trains every model in the package.

A fit has three stages. `FitPlan.of` checks the settings. Then the features and weights are fitted,
on a stream or on rows in memory. Last, `ModelTuner` prunes the model and tunes its decision rule,
and the weights of a large model are rounded.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_matrix

from textclf_torch._core.compiling import clock
from textclf_torch._core.device import Ranks
from textclf_torch._core.failures import explain_out_of_memory
from textclf_torch._core.formatting import shorten
from textclf_torch._core.labels import LabelSet
from textclf_torch._core.levels import levels_of
from textclf_torch._core.validation import checked_fields, format_setting
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.torch_resources import torch_threads
from textclf_torch.errors import InputError
from textclf_torch.evaluation import quick_scores
from textclf_torch.features.base import Featurizer, Inputs
from textclf_torch.features.device.blocks import matrix_of
from textclf_torch.model.model import Model
from textclf_torch.settings import instantiate
from textclf_torch.settings.checks import check_few_labels
from textclf_torch.settings.fit import FitSettings, TextSettings, kind_of, loosened
from textclf_torch.solvers.fits import Fit, Targets, decision_for, loss_for
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.solve import solve
from textclf_torch.solvers.trainer import NO_CALLBACKS, Callbacks, Validator
from textclf_torch.training.device_choice import device_for, repeating_on_cpu
from textclf_torch.training.featurizing import (
    fit_features,
    prepare,
    takes_encoder_shortcuts,
    without_counts,
)
from textclf_torch.training.plan import FitPlan
from textclf_torch.training.problems import Problem, as_steps, by_class
from textclf_torch.training.resuming import with_old_positive
from textclf_torch.training.rounding import SAMPLE_ROWS, round_weights
from textclf_torch.training.rows import Batches, LabelledRows
from textclf_torch.training.thresholds import HeldOut, ThresholdTuner
from textclf_torch.training.tuning import ModelTuner, Refitter, check_out_of_scope

if TYPE_CHECKING:
    from textclf_torch.training.few_labels.learner import FewLabelLearner


class UntunedModel(NamedTuple):
    """A model whose weights are fitted, with what `ModelTuner` needs to tune it.

    `held_out` has any held-out probabilities that training has already computed, such as the
    out-of-fold ones of `model="auto"`. `refitter` trains the same kind of model on a fold. A stream
    has no refitter, and gives its terms' document `frequencies` for pruning instead.
    """

    model: Model
    held_out: HeldOut | None
    refitter: Refitter | None
    frequencies: np.ndarray | None = None


class _FirstStage(NamedTuple):
    """An untuned model, and what the later stages need.

    `sample` has a few training rows, on which the effect of rounding the weights is measured.
    `counted` is the `clock` time at which counting terms ended.
    """

    untuned: UntunedModel
    thresholds: ThresholdTuner
    validation: LabelledRows | None
    sample: Inputs
    counted: float


@torch_threads()
@repeating_on_cpu
@explain_out_of_memory("training", "Try `min_df=2`, `max_features` or fewer rows.")
def fit(
    settings: FitSettings,
    rows: LabelledRows | Batches,
    validation: LabelledRows | None = None,
    callbacks: Callbacks = NO_CALLBACKS,
    columns: dict[str, list[str]] | None = None,
) -> Model:
    """Fit a model's features, weights and thresholds, on rows in memory or on a stream of batches.

    The `validation` rows are scored after every step, decide early stopping, and replace
    cross-validation for tuning. Those that are copies of training rows are left out. `columns`
    names the training file's columns by role, as in {"text": ["body"]}, and is saved in the model.
    """
    resumed = bool(callbacks.checkpoints and callbacks.checkpoints.resume)
    if isinstance(rows, Batches):
        plan = FitPlan.of(
            settings,
            streamed=True,
            on_disk=rows.scratch is not None,
            distributed=Ranks.world().size > 1,
            resumed=resumed,
        )
        started = clock()
        stage = _fit_on_stream(plan, rows, callbacks)
    else:
        plan = FitPlan.of(settings, resumed=resumed)
        started = clock()
        stage = _fit_on_rows(plan, rows, validation, callbacks, started)
    model, held_out, refitter, frequencies = stage.untuned
    model.settings = saved_settings(settings)
    model.columns = dict(columns or {})
    if isinstance(settings, TextSettings):
        model.columns |= settings.feature_columns
    tuner = ModelTuner(plan, stage.thresholds, stage.validation, refitter)
    model = tuner.finish(model, held_out, frequencies)
    round_weights(model, stage.sample)
    model.details.feature_seconds += stage.counted - started
    model.details.fit_seconds = clock() - started - model.details.feature_seconds
    return model


def _fit_on_stream(plan: FitPlan, rows: Batches, callbacks: Callbacks) -> _FirstStage:
    from textclf_torch.training.streaming import Shard

    with Shard(plan, rows.scratch) as shard:
        shard.read(rows.batches, rows.spellings)
        validation = rows.validation(shard.labels)
        counted = clock()
        thresholds = _threshold_tuner(plan, shard.labels, validation)
        held_out = None
        if validation is None and thresholds.needs_held_out:
            held_out = shard.held_out_probabilities()
        sample = shard.sample(SAMPLE_ROWS)
        model = shard.fit(callbacks, partial(_validator, plan.settings, validation))
    untuned = UntunedModel(model, held_out, None, shard.frequencies)
    return _FirstStage(untuned, thresholds, validation, sample, counted)


def _fit_on_rows(
    plan: FitPlan,
    rows: LabelledRows,
    validation: LabelledRows | None,
    callbacks: Callbacks,
    started: float,
) -> _FirstStage:
    settings = plan.settings
    thresholds = _threshold_tuner(plan, rows.labels, validation)
    if separator := getattr(settings, "level_separator", None):
        _require_paths(rows.labels, separator)
    check_few_labels(
        settings,
        label_names=rows.descriptions is not None,
        unlabelled=rows.unlabelled is not None,
        multilabel=rows.labels.multilabel,
    )
    rows = rows.without_zero_weights()
    if len(rows) < 2 and rows.descriptions is None:
        raise InputError("There is only one row to train on. A classifier needs two or more.")
    unseen = validation
    if validation and settings.group_duplicates:
        unseen = validation.unseen_in(rows, settings.group_near_duplicates)
    # If every validation row is a copy, the trainer still scores them, but tuning uses folds.
    fitter = MemoryFitter(plan, rows, unseen, unseen or validation, started)
    untuned = fitter.fit(settings, callbacks)
    texts = rows.all_texts()
    inputs = Inputs(texts) if texts else rows.inputs
    sample = inputs.take(np.arange(0, len(inputs), len(inputs) // SAMPLE_ROWS + 1))
    return _FirstStage(untuned, thresholds, unseen, sample, fitter.counted)


def _require_paths(labels: LabelSet, separator: str) -> None:
    if labels.multilabel:
        raise InputError(
            "`level_separator` needs one path for each row, but y has lists of labels."
        )
    if len(levels_of(labels.names, separator)) < 2:
        raise InputError(
            f"No label contains the {format_setting('level_separator', separator)}. The labels "
            f'look like "{shorten(labels.names[0])}". Correct the separator, or remove it.'
        )


def _threshold_tuner(
    plan: FitPlan, labels: LabelSet, validation: LabelledRows | None
) -> ThresholdTuner:
    """Check the settings against the labels and the validation rows, before training starts."""
    plan.require_validation(validation)
    check_out_of_scope(plan.settings, labels)
    settings = with_old_positive(plan.settings, labels) if plan.resumed else plan.settings
    return ThresholdTuner(settings, labels)


@dataclass
class MemoryFitter:
    """Fits an untuned model to rows in memory.

    That takes one call of the solver, the search of `model="auto"`, or one of the methods of
    `few_labels/`, which also learn from label names and unlabelled texts. `validation` is for
    tuning, and has no copies of the training rows. `monitored` has the rows that the trainer scores
    after every step: the same rows or, if all were copies, the user's whole validation set.
    `started` and `counted` are the `clock` times around the counting of terms.
    """

    plan: FitPlan
    rows: LabelledRows
    validation: LabelledRows | None
    monitored: LabelledRows | None
    started: float
    counted: float = 0.0

    def fit(self, settings: FitSettings, callbacks: Callbacks) -> UntunedModel:
        if self.rows.weak is not None:
            return self._with_weak_labels(settings, callbacks)
        if not isinstance(settings, TextSettings) or settings.encoder is None:
            return self._on_labelled_rows(settings, callbacks)
        if takes_encoder_shortcuts(settings, self.rows):
            from textclf_torch.training.auto.encoder_shortcuts import search_with_shortcuts

            rows = _prepared(replace(settings, encoder=None), self.rows)
            self.counted = clock()
            return UntunedModel(*search_with_shortcuts(settings, rows, self.started), None)
        if settings.encoder_distill:
            return self._through_teacher(settings, callbacks)
        from textclf_torch.training.few_labels import preparing

        self.rows, learner = preparing.learner_for(settings, self.rows, self.validation)
        if learner is None:
            return self._on_labelled_rows(settings, callbacks)
        can_use_folds = preparing.folds_can_judge(settings, self.rows)
        if can_use_folds and kind_of(settings).method == "search":
            fitted = self._on_labelled_rows(settings, callbacks, learner)
        else:
            fitted = self._with_extra_rows(settings, callbacks, learner, can_use_folds)
        details = fitted.model.details
        description = preparing.description_of(learner, self.rows)
        details.few_labels = description | (details.few_labels or {})
        return fitted

    def _on_labelled_rows(
        self, settings: FitSettings, callbacks: Callbacks, learner: "FewLabelLearner | None" = None
    ) -> UntunedModel:
        rows = _prepared(settings, self.rows)
        self.counted = clock()
        if isinstance(settings, TextSettings) and kind_of(settings).method == "search":
            from textclf_torch.training.auto.search import Search

            search = Search(settings, rows, self.started, learner)
            model, held_out = search.run()
            return UntunedModel(model, held_out, Refitter(search.rows, search.fit_again))
        model = _fit_weights(settings, rows, self.monitored, callbacks)
        # Thresholds for F1 need only rough scores, but a temperature or a target needs better ones.
        is_rough = rows.labels.multilabel and not (
            settings.calibrate or settings.targets.by_metric()
        )
        in_folds = loosened(settings, 1e-2) if is_rough else loosened(settings)
        fit_fold = partial(_fit_weights, in_folds, approximate=is_rough)
        return UntunedModel(model, None, Refitter(rows, fit_fold))

    def _with_weak_labels(self, settings: FitSettings, callbacks: Callbacks) -> UntunedModel:
        """Fit on every row, and then correct the model on the trusted rows."""
        from textclf_torch.training.weak_labels import WeakSupervision

        supervision = WeakSupervision(settings, _prepared(settings, self.rows))
        if self.validation is None:
            supervision.require_rows_for_tuning()
        self.rows = supervision.labelled_rows()
        model, _, refitter, _ = self._on_labelled_rows(settings, callbacks)
        assert refitter is not None
        return UntunedModel(*supervision.corrected(model, refitter))

    def _with_extra_rows(
        self,
        settings: TextSettings,
        callbacks: Callbacks,
        learner: "FewLabelLearner",
        can_use_folds: bool,
    ) -> UntunedModel:
        """Fit one model on the labelled rows, the labels' names and any self-labelled texts.

        If there are enough labelled rows for folds, those decide whether self-training helps.
        Otherwise the model uses only the encoder's last layer, which is best with very few rows.
        """
        from textclf_torch.training.few_labels import preparing, safeguard

        self.counted = clock()
        rows = replace(self.rows, inputs=without_counts(self.rows.inputs))
        model_settings = settings if can_use_folds else preparing.last_layer_settings(settings)
        fit_weights = partial(_fit_weights, last_layer_only=not can_use_folds)

        def fit_fold(rows: LabelledRows, self_trained: bool) -> Model:
            extended = learner.with_extra_rows(rows, self_trained=self_trained, in_fold=True)
            return fit_weights(loosened(model_settings), extended)

        self_trained = learner.spreads
        if self_trained and can_use_folds:
            options = True, False
            best = safeguard.best_candidate(
                rows, settings, lambda rows: [fit_fold(rows, option) for option in options]
            )
            self_trained = options[best]
        extended = learner.with_extra_rows(rows, self_trained=self_trained, in_fold=False)
        model = fit_weights(model_settings, extended, self.monitored, callbacks)
        if learner.spreads and not self_trained:
            model.details.few_labels = {"unlabelled_used": False}
        refitter = Refitter(rows, partial(fit_fold, self_trained=self_trained))
        return UntunedModel(model, None, refitter)

    def _through_teacher(self, settings: TextSettings, callbacks: Callbacks) -> UntunedModel:
        """Fit a teacher with the encoder, and distil it into a student that has only n-grams."""
        from textclf_torch.training.few_labels import distillation, preparing

        teaching = distillation.teacher_settings(settings)
        teacher, held_out, refitter, _ = self.fit(teaching, NO_CALLBACKS)
        assert refitter is not None
        teacher.settings = saved_settings(teaching)
        thresholds = ThresholdTuner(teaching, teacher.labels)
        tuner = ModelTuner(
            replace(self.plan, settings=teaching), thresholds, self.validation, refitter
        )
        teacher = tuner.finish(teacher, held_out, None)
        learning = distillation.student_settings(settings, self.rows)
        student = distillation.Student(teacher, refitter, partial(_fit_weights, loosened(learning)))
        if preparing.folds_can_judge(settings, self.rows):
            student.choose_weighting(settings)
        rows = distillation.taught_rows(teacher, self.rows, student.weighting)
        model = _fit_weights(learning, rows, self.monitored, callbacks)
        model.details.teacher = teacher
        used = {"unlabelled_used": student.weighting != "none"}
        model.details.few_labels = (teacher.details.few_labels or {}) | used
        return UntunedModel(model, None, student.refitter())


def _fit_weights(
    settings: FitSettings,
    rows: LabelledRows,
    validation: LabelledRows | None = None,
    callbacks: Callbacks = NO_CALLBACKS,
    *,
    last_layer_only: bool = False,
    approximate: bool = False,
) -> Model:
    """Fit the featurizers, move the features to a device, and solve for one model's weights.

    With `last_layer_only`, every feature except the encoder's last layer gets a weight of zero.
    `approximate` is as in `Fit`.
    """
    started = clock()
    rows = _prepared(settings, rows)
    featurizers, blocks = fit_features(settings, rows, callbacks.saved_fit.robust_columns)
    n_features = sum(block.shape[1] for block in blocks)
    device = device_for(settings, rows.inputs, rows.labels.n_outputs, n_features)
    if last_layer_only:
        # A column of zeros keeps a weight of zero under every solver.
        encoder: Any = featurizers[1]
        blocks[0] = csr_matrix(blocks[0].shape, dtype=np.float32)
        blocks[1][:, encoder.centre.shape[1] :] = 0
    features = BlockMatrix.of(blocks, device)
    del blocks
    validate = _validator(settings, validation, featurizers, device)
    seconds = clock() - started
    features, targets, weights = Problem.of(rows, features)
    fits = [Fit(settings, weights, approximate=approximate)]
    (solution,) = solve(features, targets, fits, None, validate, callbacks)
    model = by_class(solution, rows.labels).model(settings, featurizers, rows.labels)
    model.details.feature_seconds = seconds
    return model


def _prepared(settings: FitSettings, rows: LabelledRows) -> LabelledRows:
    return replace(rows, inputs=prepare(settings, rows.inputs, rows.labels.n_outputs))


def _validator(
    settings: FitSettings,
    rows: LabelledRows | None,
    featurizers: list[Featurizer],
    device: torch.device,
) -> Validator | None:
    """Return the function that the trainer calls after every step to score the validation rows."""
    if rows is None:
        return None
    rows = as_steps(rows)
    labels = rows.labels
    loss = loss_for(settings, labels, device)
    decision = decision_for(settings, labels)
    targets = gold = rows.targets
    weights = rows.weights
    n_labels = len(labels)
    if targets.ndim == 1:
        # A class that training never saw has a negative index. Its rows add nothing to the loss,
        # and count as wrong answers for one extra class.
        known = targets >= 0
        gold = np.where(known, targets, n_labels)
        targets = targets.clip(0)
        weights = known * weights
        n_labels += 1
    shares = weights[:, None] / (weights.sum() or 1)
    features = matrix_of(featurizers, rows.inputs, device)
    batch = Targets(labels, targets, device).batch(features, loss, shares)

    @torch.no_grad()
    def validate(linear: SparseLinear) -> dict[str, float]:
        scores = linear(batch.features)
        total = (loss.values(scores, batch.targets) * batch.weights).sum()
        predicted = decision.decide(decision.probabilities(scores.cpu().numpy()))
        return {"loss": float(total), **quick_scores(gold, predicted, n_labels, rows.weights)}

    return validate


def saved_settings(settings: FitSettings) -> TextSettings:
    """Return a copy of the settings to store in a `Model`, with only values that JSON can hold."""
    saved = TextSettings(**checked_fields(settings))
    saved.optimizer = instantiate.describe(settings.optimizer)
    saved.loss = instantiate.describe(settings.loss)
    if saved.features:
        saved.features = replace(saved.features)
    return saved
