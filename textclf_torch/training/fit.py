"""`fit(settings, rows) -> Model`: the one route to a model, for commands and estimators alike."""

import time

from textclf_torch._core.labels import LabelSet
from textclf_torch._core.out_of_memory import explain_out_of_memory
from textclf_torch._kernels.torch_threads import torch_threads
from textclf_torch.errors import InputError
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import check, check_few_labels, needing_held_out_rows
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.solvers.custom_checks import check_custom
from textclf_torch.solvers.trainer import NO_CALLBACKS, Callbacks
from textclf_torch.training.device_choice import repeating_on_cpu
from textclf_torch.training.in_memory import MemoryFitter, saved_settings
from textclf_torch.training.rejection import check_out_of_scope
from textclf_torch.training.rows import Batches, LabelledRows
from textclf_torch.training.thresholds import ThresholdTuner
from textclf_torch.training.tuning import ModelTuner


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
    """Fit features, weights and thresholds to rows in memory, or to a stream.

    Validation rows are scored at every step, decide early stopping, and replace cross-validation
    for tuning. Any that are copies of training rows are left out. `columns` names the training
    file's columns by role, and is saved with the model.
    """
    check(settings, streamed=isinstance(rows, Batches))
    check_custom(settings)
    started, held_out, refitter, frequencies = time.perf_counter(), None, None, None
    if isinstance(rows, Batches):
        from textclf_torch.training.streaming import Shard

        assert isinstance(settings, TextSettings)
        with Shard(settings, rows.scratch) as shard:
            shard.read(rows.batches, rows.spellings)
            validation, counted = rows.validation(shard.labels), time.perf_counter()
            thresholds = _threshold_tuner(settings, shard.labels, validation, callbacks)
            if validation is None and (tuned := needing_held_out_rows(settings)):
                raise InputError(f"A stream needs validation rows for {' and '.join(tuned)}.")
            if validation is None and thresholds.needs_held_out:
                held_out = shard.held_out_probabilities()
            model, frequencies = shard.fit(validation, callbacks), shard.frequencies
    else:
        thresholds = _threshold_tuner(settings, rows.labels, validation, callbacks)
        check_few_labels(
            settings,
            label_names=rows.descriptions is not None,
            unlabelled=rows.unlabelled is not None,
            multilabel=rows.labels.multilabel,
        )
        rows = rows.without_zero_weights()
        if len(rows) < 2 and rows.descriptions is None:
            raise InputError("There is only one row to train on. A classifier needs two or more.")
        all_validation = validation
        if validation and settings.group_duplicates:
            # If every row is a copy, the trainer still scores them, but tuning uses folds.
            validation = validation.unseen_in(rows, settings.group_near_duplicates)
        fitter = MemoryFitter(rows, validation, all_validation, started)
        model, held_out, refitter = fitter.fit(settings, callbacks)
        counted = fitter.counted
    model.settings, model.columns = saved_settings(settings), dict(columns or {})
    if isinstance(settings, TextSettings):
        model.columns |= settings.feature_columns
    model = ModelTuner(thresholds, validation, refitter).finish(model, held_out, frequencies)
    model.details.feature_seconds += counted - started
    model.details.fit_seconds = time.perf_counter() - started - model.details.feature_seconds
    return model


def _threshold_tuner(
    settings: FitSettings, labels: LabelSet, validation: LabelledRows | None, callbacks: Callbacks
) -> ThresholdTuner:
    if settings.patience is not None and validation is None:
        raise InputError("`patience` needs validation rows to decide when to stop. Give some.")
    check_out_of_scope(settings, labels)
    resumed = bool(callbacks.checkpoints and callbacks.checkpoints.resume)
    return ThresholdTuner(settings, labels, resumed)
