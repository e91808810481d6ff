"""`fit(settings, rows) -> Model`: the one route to a model, for commands and estimators alike."""

import time
from dataclasses import replace
from functools import partial

from textclf_torch._core.labels import LabelSet
from textclf_torch._core.out_of_memory import explain_out_of_memory
from textclf_torch._core.validation import checked_fields
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.torch_threads import torch_threads
from textclf_torch.errors import InputError
from textclf_torch.model.model import Model
from textclf_torch.settings import instantiate
from textclf_torch.settings.checks import check, needing_held_out_rows
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.settings.models import kind_of
from textclf_torch.solvers.custom_checks import check_custom
from textclf_torch.solvers.fits import Fit, Targets
from textclf_torch.solvers.solve import solve
from textclf_torch.solvers.trainer import NO_CALLBACKS, Callbacks
from textclf_torch.training.device_choice import device_for
from textclf_torch.training.featurizing import fit_features, prepare
from textclf_torch.training.rows import Batches, LabelledRows
from textclf_torch.training.thresholds import ThresholdTuner
from textclf_torch.training.tuning import ModelTuner, Refitter
from textclf_torch.training.validation import validator


@torch_threads()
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
            shard.read(rows.batches)
            validation, counted = rows.validation(shard.labels), time.perf_counter()
            thresholds = _threshold_tuner(settings, shard.labels, validation, callbacks)
            if validation is None and (tuned := needing_held_out_rows(settings)):
                raise InputError(f"A stream needs validation rows for {' and '.join(tuned)}.")
            model, frequencies = shard.fit(validation, callbacks), shard.frequencies
    else:
        thresholds = _threshold_tuner(settings, rows.labels, validation, callbacks)
        rows = rows.without_zero_weights()
        if len(rows) < 2:
            raise InputError("There is only one row to train on. A classifier needs two or more.")
        all_validation = validation
        if validation and settings.group_duplicates:
            # If every row is a copy, the trainer still scores them, but tuning uses folds.
            validation = validation.unseen_in(rows)
        rows = replace(rows, inputs=prepare(settings, rows.inputs, rows.labels.n_outputs))
        counted = time.perf_counter()
        if isinstance(settings, TextSettings) and kind_of(settings).method == "search":
            from textclf_torch.training.auto.search import Search

            search = Search(settings, rows, started)
            model, held_out = search.run()
            refitter = Refitter(search.rows, search.fit_again)
        else:
            model = _fit_weights(settings, rows, validation or all_validation, callbacks)
            # Tuning needs only one or two digits of each score.
            loose = replace(settings, tolerance=max(settings.tolerance, 1e-3))
            refitter = Refitter(rows, partial(_fit_weights, loose))
    model.settings, model.columns = checked_fields(settings), dict(columns or {})
    for name in instantiate.NAMES:
        model.settings[name] = instantiate.describe(getattr(settings, name))
    if isinstance(settings, TextSettings):
        model.settings["features"] = settings.features and vars(settings.features).copy()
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
    resumed = bool(callbacks.checkpoints and callbacks.checkpoints.resume)
    return ThresholdTuner(settings, labels, resumed)


def _fit_weights(
    settings: FitSettings,
    rows: LabelledRows,
    validation: LabelledRows | None = None,
    callbacks: Callbacks = NO_CALLBACKS,
) -> Model:
    started = time.perf_counter()
    device = device_for(settings, rows.inputs, rows.labels.n_outputs)
    robust = callbacks.checkpoints is None or callbacks.checkpoints.robust_columns
    featurizers, blocks = fit_features(settings, rows, robust)
    features = BlockMatrix.of(blocks, device)
    del blocks
    validate = validator(settings, validation, featurizers, device)
    seconds = time.perf_counter() - started
    targets, fits = Targets(rows.labels, rows.targets, device), [Fit(settings, rows.weights)]
    (solution,) = solve(features, targets, fits, None, validate, callbacks)
    model = solution.model(settings, featurizers, rows.labels)
    model.details.feature_seconds = seconds
    return model
